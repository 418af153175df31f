#include "half_matmul.h"

#include "vectors.h"

namespace {

constexpr int kPanel = 32;
constexpr int kVectors = kPanel / kLanes;
constexpr uintptr_t kPrefetchBytes = 2048;

// Multiplies some rows with one panel. `count` of its columns are in the result.
template <int Rows>
void multiply_tile(const float* x, int64_t depth, const uint16_t* weights, float* y,
                   int64_t columns, int64_t count) {
  Floats sums[Rows][kVectors] = {};
  for (int64_t i = 0; i < depth; i++, weights += kPanel) {
    uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) + kPrefetchBytes;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; vector++) {
      Floats own = load_halves(weights + vector * kLanes);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; row++) {
        Floats& sum = sums[row][vector];
        sum = multiply_add(repeat(x[row * depth + i]), own, sum);
      }
    }
  }
  for (int row = 0; row < Rows; row++) {
    float results[kPanel];
    for (int vector = 0; vector < kVectors; vector++) {
      store(results + vector * kLanes, sums[row][vector]);
    }
    memcpy(y + row * columns, results, count * sizeof(float));
  }
}

}  // namespace

HalfMatMul::HalfMatMul(Attributes& attributes)
    : columns(attributes.integer("columns")) {
  attributes.require(columns > 0, "columns: expected at least one");
}

void HalfMatMul::compute(Call& call) const {
  Tensor<float> x = call.input<float>(0);
  Tensor<uint16_t> weights = call.input<uint16_t>(1);
  int64_t rows = x.shape.rows();
  int64_t depth = x.shape.last();
  int64_t panels = divide_up(columns, kPanel);
  call.require(depth > 0, "x: expected a last axis that is not empty");
  if (!call.require(weights.shape == Shape{3, {panels, depth, kPanel}},
                    "weights: their shape fits neither x nor the columns")) {
    return;
  }
  float* y = call.output<float>(0, x.shape.with_last(columns));
  call.scratch(0);
  call.parallel_for(panels, [&](int64_t panel) {
    int64_t first = panel * kPanel;
    for (int64_t row = 0; row < rows; row += kHalfProductRows) {
      int64_t count = smaller(rows - row, kHalfProductRows);
      with_constant<kHalfProductRows>(count, [&]<int Rows> {
        multiply_tile<Rows>(x.data + row * depth, depth, weights.data + first * depth,
                            y + row * columns + first, columns,
                            smaller(columns - first, kPanel));
      });
    }
  });
}
