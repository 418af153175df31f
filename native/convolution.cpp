#include "convolution.h"

#include "vectors.h"

namespace {

constexpr int kPanel = 8;
// A tile of this many rows and vectors fills the registers.
constexpr int kRows = kLanes / 2;
constexpr int kVectors = 3;
constexpr int64_t kTile = kVectors * kLanes;
// A task copies its positions of all channels into a block on its stack, which stays
// in the second-level cache.
constexpr int64_t kBlockValues = 1 << 16;
constexpr int64_t kMostPositions = 192;
constexpr int64_t kRowsPerTask = 128;
constexpr int64_t kLargestAttribute = 1024;

struct Block {
  const float* values;
  int64_t channels;
  int64_t width;
  int64_t taps;
  int64_t dilation;
};

// Copies `width` values of a channel from `first` on, with zeros outside of it.
void copy_activated(const float* channel, int64_t length, int64_t first, int64_t width,
                    float slope, float* target) {
  int64_t start = smaller(larger(-first, 0), width);
  int64_t stop = larger(smaller(length - first, width), start);
  memset(target, 0, start * sizeof(float));
  for (int64_t i = start; i < stop; i += kLanes) {
    Floats own = load_up_to(channel + first + i, stop - i);
    store_up_to(target + i, own < 0.0f ? own * slope : own, stop - i);
  }
  memset(target + stop, 0, (width - stop) * sizeof(float));
}

void multiply_tile(const Block& block, int64_t position, const float* weights,
                   float (*results)[kTile]) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t channel = 0; channel < block.channels; channel++) {
    const float* x = block.values + channel * block.width + position;
    for (int64_t tap = 0; tap < block.taps; tap++) {
      Floats inputs[kVectors];
#pragma GCC unroll 3
      for (int vector = 0; vector < kVectors; vector++) {
        inputs[vector] = load<Floats>(x + vector * kLanes);
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; row++) {
        Floats weight = repeat(weights[row]);
#pragma GCC unroll 3
        for (int vector = 0; vector < kVectors; vector++) {
          sums[row][vector] = multiply_add(weight, inputs[vector], sums[row][vector]);
        }
        // AVX2 has no register to spare, so the next weight must not be loaded early.
        asm volatile(""
                     : "+v"(sums[row][0]), "+v"(sums[row][1]),
                       "+v"(sums[row][2])::"memory");
      }
      x += block.dilation;
      weights += kPanel;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; row++) {
#pragma GCC unroll 3
    for (int vector = 0; vector < kVectors; vector++) {
      store(results[row] + vector * kLanes, sums[row][vector]);
    }
  }
}

// `residual` is null unless it is to be added.
void store_sums(const float* sums, int64_t count, float bias, const float* residual,
                float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats own = load<Floats>(sums + i) + bias;
    if (residual) {
      own += load_up_to(residual + i, count - i);
    }
    store_up_to(y + i, own, count - i);
  }
}

// Stores one phase's sums from `first` on, as far as they lie within the channel.
void interleave(const float* sums, float bias, int64_t first, int64_t phases,
                int64_t length, float* channel) {
  for (int64_t i = 0; i < kTile; i++) {
    int64_t at = first + i * phases;
    if (at >= 0 && at < length) {
      channel[at] = sums[i] + bias;
    }
  }
}

}  // namespace

Conv1d::Conv1d(Attributes& attributes)
    : dilation(attributes.integer("dilation")),
      padding(attributes.integer("padding")),
      slope(attributes.real("slope")),
      phases(attributes.integer("phases")),
      crop(attributes.integer("crop")),
      adds_input(attributes.integer("adds_input")) {
  attributes.require(dilation > 0 && padding >= 0 && crop >= 0 && crop < phases &&
                         larger(larger(dilation, padding), phases) <= kLargestAttribute,
                     "expected a dilation, padding, phases and crop within bounds");
}

void Conv1d::compute(Call& call) const {
  Tensor<float> x = call.input<float>(0);
  Tensor<float> weights = call.input<float>(1);
  Tensor<float> bias = call.input<float>(2);
  int64_t batch = x.shape.sizes[0];
  int64_t channels = x.shape.sizes[1];
  int64_t length = x.shape.sizes[2];
  int64_t taps = weights.shape.sizes[2];
  int64_t rows = bias.shape.last();
  call.require(x.shape.rank == 3 && channels > 0, "x: expected 3 axes, with channels");
  call.require(bias.shape.rank == 1 && rows > 0 && rows % phases == 0,
               "bias: expected a value for each phase of each channel");
  call.require(!adds_input || (rows == channels && phases == 1),
               "expected a result of the input's shape, to add that");
  Shape expected = {4, {divide_up(rows, kPanel), channels, taps, kPanel}};
  if (!call.require(taps > 0 && weights.shape == expected,
                    "weights: their shape fits neither x nor the bias")) {
    return;
  }
  int64_t halo = (taps - 1) * dilation;
  int64_t positions = smaller(kBlockValues / channels - halo, kMostPositions);
  positions -= positions % kTile;
  if (!call.require(positions > 0, "expected fewer channels, or a smaller reach")) {
    return;
  }
  float* y = call.output<float>(0, {3, {batch, rows / phases, length * phases}});
  call.scratch(0);
  // With a crop, the last values come from one more position.
  int64_t all_positions = length + (crop > 0);
  int64_t blocks = divide_up(all_positions, positions);
  int64_t groups = divide_up(rows, kRowsPerTask);
  call.parallel_for(batch * blocks * groups, [&](int64_t task) {
    int64_t first_row = task % groups * kRowsPerTask;
    int64_t first = task / groups % blocks * positions;
    const float* own_x = x.data + task / groups / blocks * channels * length;
    float* own_y = y + task / groups / blocks * rows * length;
    int64_t count = smaller(positions, all_positions - first);
    alignas(kCacheLine) float values[kBlockValues];
    Block block = {values, channels, round_up(count, kTile) + halo, taps, dilation};
    for (int64_t channel = 0; channel < channels; channel++) {
      copy_activated(own_x + channel * length, length, first - padding, block.width,
                     slope, values + channel * block.width);
    }
    int64_t last_row = smaller(first_row + kRowsPerTask, rows);
    for (int64_t top = first_row; top < last_row; top += kRows) {
      const float* panel = weights.data + top / kPanel * channels * taps * kPanel;
      for (int64_t at = first; at < first + count; at += kTile) {
        float sums[kRows][kTile];
        multiply_tile(block, at - first, panel + top % kPanel, sums);
        for (int64_t row = top; row < smaller(top + kRows, rows); row++) {
          if (phases > 1) {
            interleave(sums[row - top], bias.data[row],
                       at * phases + row % phases - crop, phases, length * phases,
                       own_y + row / phases * length * phases);
          } else {
            store_sums(sums[row - top], smaller(kTile, length - at), bias.data[row],
                       adds_input ? own_x + row * length + at : nullptr,
                       own_y + row * length + at);
          }
        }
      }
    }
  });
}
