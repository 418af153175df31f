// HalfMatMul multiplies a few rows of FP32 by weights that are stored in FP16. All its
// arithmetic is in FP32. Such a product is bound by reading the weights, which are half
// as large here.
//
// The inputs are:
//   x        [..., depth]
//   weights  [panels, depth, 32], where a panel has 32 of the columns

#pragma once

#include "call.h"

struct HalfMatMul {
  static constexpr const char* kName = "HalfMatMul";
  static constexpr ort::ElementType kInputs[] = {ort::kFloat, ort::kFloat16};

  explicit HalfMatMul(Attributes& attributes);
  void compute(Call& call) const;

  // The last panel is padded, so the weights' shape does not show this number.
  int64_t columns;
};
