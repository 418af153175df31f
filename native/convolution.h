// Conv1d is a convolution along the last axis whose result is as long as its input, as
// in a voice's vocoder. It also does the leaky ReLU before it, and the residual sum
// after it, which would each cost a pass over the memory.
//
// A transposed convolution with a stride of n is n ordinary ones, its phases, whose
// results are interleaved. Each phase of each output channel is a row of the weights.
//
// The inputs are:
//   x        [batch, channels, length]
//   weights  [panels, channels, taps, 8], where a panel has 8 of the rows
//   bias     [rows]

#pragma once

#include "call.h"

struct Conv1d {
  static constexpr const char* kName = "Conv1d";
  static constexpr ort::ElementType kInputs[] = {ort::kFloat, ort::kFloat, ort::kFloat};

  explicit Conv1d(Attributes& attributes);
  void compute(Call& call) const;

  int64_t dilation;
  // The number of zeros before the input.
  int64_t padding;
  // The negative values of the input are multiplied by this.
  float slope;
  int64_t phases;
  // This many of the first interleaved values are no part of the result.
  int64_t crop;
  bool adds_input;
};
