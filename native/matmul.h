// QuantizedMatMul rounds its input to 8 bits, with a scale for each block of a row, and
// multiplies it by weights of 8 or 4 bits. A row's result depends neither on the other
// rows nor on the threads.
//
// The inputs are:
//   x              [..., depth], or twice as wide if `gated` is set
//   weights        [panels, blocks, bytes of a block]
//   block_scales   [panels, blocks, 32] for 4 bits, and empty for 8
//   column_scales  [columns]
//   norm_weights   [depth] for an RMS norm that x goes through first, or empty
//   addend         [..., columns], which is added to the result, or empty
// native/packing.py in the Python package describes how the weights are packed.

#pragma once

#include "call.h"

struct MatMul {
  static constexpr const char* kName = "QuantizedMatMul";
  static constexpr ort::ElementType kInputs[] = {
      ort::kFloat, ort::kUint8, ort::kFloat16, ort::kFloat, ort::kFloat, ort::kFloat};

  explicit MatMul(Attributes& attributes);
  void compute(Call& call) const;

  int64_t bits;
  // The input is first multiplied by orthonormal Hadamard matrices of this size.
  int64_t rotation;
  // The input is the SiLU of its own first half, times its second half.
  bool is_gated;
  // The norm adds this to the mean of the squares.
  float epsilon;
};
