#include "matmul.h"

#include "vectors.h"

namespace {

// A panel is this many columns of the weights.
constexpr int kPanel = 32;
constexpr int kRowsPerRounding = 4;
constexpr int kBlocksPerRounding = 16;
// A lone pass over a panel is bound by memory, and asks for its weights this early.
constexpr int64_t kPrefetchBytes = 4096;
// This is the shape of an input that is not used.
constexpr Shape kEmpty = {1, {0}};

// The inputs of one row that are multiplied with one block of a panel. A scale for each
// block keeps one large input from taking the precision of the whole row.
struct BlockScale {
  float scale;
  // The stored weights are unsigned. Adding this to a block's sum makes up for that.
  int32_t offset;
};

// Asks for weights before they are needed, at an even pace during a pass.
struct Prefetcher {
  uintptr_t address;
  int64_t bytes_per_step;

  template <int StepBytes>
  void next_step() {
    for (int offset = 0; offset < StepBytes; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, 2);
    }
    address += bytes_per_step;
  }
};

// One product. Its rows are taken in tiles of kProductRows.
template <int Bits>
class Product {
 public:
  Product(const MatMul& options, Call& call)
      : options_(options),
        call_(call),
        x_(call.input<float>(0)),
        weights_(call.input<uint8_t>(1)),
        block_scales_(call.input<uint16_t>(2)),
        column_scales_(call.input<float>(3)),
        norm_weights_(call.input<float>(4)),
        addend_(call.input<float>(5)) {}

  void run() {
    if (!has_valid_shapes()) {
      return;
    }
    int64_t input_blocks = round_up(rows_, kProductRows) * blocks_;
    int64_t level_bytes = input_blocks * kBlock;
    y_ = call_.output<float>(0, x_.shape.with_last(columns_));
    uint8_t* scratch = call_.scratch(level_bytes + input_blocks * sizeof(BlockScale));
    if (call_.error() || !rows_) {
      return;
    }
    levels_ = reinterpret_cast<int8_t*>(scratch);
    scales_ = reinterpret_cast<BlockScale*>(scratch + level_bytes);
    call_.parallel_for(divide_up(rows_, kRowsPerRounding), [&](int64_t task) {
      int64_t first = task * kRowsPerRounding;
      for (int64_t row = first; row < smaller(first + kRowsPerRounding, rows_); row++) {
        round_row(row);
      }
    });
    call_.parallel_for(panels_, [&](int64_t panel) { multiply_panel(panel); });
  }

 private:
  // A block is this many of a panel's rows.
  static constexpr int kBlock = Bits == 8 ? 64 : 32;
  static constexpr int kStepBytes = kPanel * kStep * Bits / 8;
  static constexpr int kBlockBytes = kBlock / kStep * kStepBytes;
  static constexpr int kWeightOffset = Bits == 8 ? kByteOffset : 8;

  bool has_valid_shapes() const {
    Shape of_scales = Bits == 4 ? Shape{3, {panels_, blocks_, kPanel}} : kEmpty;
    if (!call_.require(depth_ > 0, "x: expected a last axis that is not empty")) {
      return false;
    }
    call_.require(!options_.is_gated || x_.shape.last() % 2 == 0,
                  "x: expected two equal halves");
    call_.require(depth_ % options_.rotation == 0,
                  "x: expected a multiple of the rotation's size");
    call_.require(options_.rotation <= kBlock, "rotation: expected at most a block");
    call_.require(column_scales_.shape.rank == 1, "column_scales: expected one axis");
    call_.require(weights_.shape == Shape{3, {panels_, blocks_, kBlockBytes}},
                  "weights: their shape fits neither x nor column_scales");
    call_.require(!has_norm_ || norm_weights_.shape == Shape{1, {depth_}},
                  "norm_weights: expected one for each input");
    call_.require(!has_norm_ || !options_.is_gated,
                  "norm_weights: expected none for a gated input");
    call_.require(!has_addend_ || addend_.shape == x_.shape.with_last(columns_),
                  "addend: expected the shape of the result");
    return call_.require(block_scales_.shape == of_scales,
                         "block_scales: their shape does not fit the weights");
  }

  void round_row(int64_t row) const {
    const float* x = x_.data + row * x_.shape.last();
    float factor = 1 / __builtin_sqrtf(options_.rotation);
    if (has_norm_) {
      factor /= __builtin_sqrtf(sum_of_squares(x, depth_) / depth_ + options_.epsilon);
    }
    int64_t index = row / kProductRows * blocks_ * kProductRows + row % kProductRows;
    // A block's steps wait for each other. Taking several blocks through each step lets
    // the CPU overlap them.
    for (int64_t first = 0; first < blocks_; first += kBlocksPerRounding) {
      int64_t count = smaller(blocks_ - first, kBlocksPerRounding);
      alignas(kCacheLine) float values[kBlocksPerRounding * kBlock];
      float sizes[kBlocksPerRounding];
      read_inputs(x, first * kBlock, count * kBlock, values);
      hadamard(values, count * kBlock, options_.rotation);
      for (int64_t block = 0; block < count; block++) {
        sizes[block] = level_size(values + block * kBlock, kBlock);
      }
      for (int64_t block = 0; block < count; block++) {
        int32_t total = round_to_levels(values + block * kBlock, kBlock, sizes[block],
                                        levels_ + index * kBlock);
        scales_[index] = {sizes[block] * factor, -kWeightOffset * total};
        index += kProductRows;
      }
    }
  }

  // Copies a part of a row, after any gate or norm's weights. Past its end are zeros.
  void read_inputs(const float* x, int64_t start, int64_t count, float* values) const {
    int64_t depth = depth_;
    const float* weights = norm_weights_.data;
    memset(values + count - kBlock, 0, kBlock * sizeof(float));
    for (int64_t i = start; i < smaller(start + count, depth); i += kLanes) {
      Floats own = load_up_to(x + i, depth - i);
      if (options_.is_gated) {
        own = own / (1 + exponential(-own)) * load_up_to(x + depth + i, depth - i);
      } else if (has_norm_) {
        own *= load_up_to(weights + i, depth - i);
      }
      store(values + i - start, own);
    }
  }

  // A panel stays in the cache for all of its passes, and the next is fetched
  // meanwhile.
  void multiply_panel(int64_t panel) const {
    constexpr int kPassesPerTile = kPanel / 2 / kLanes;
    int64_t panel_bytes = blocks_ * kBlockBytes;
    int64_t passes = divide_up(rows_, kProductRows) * kPassesPerTile;
    Prefetcher ahead = {
        .address = reinterpret_cast<uintptr_t>(weights_.data) + panel * panel_bytes +
                   (passes == 1 ? kPrefetchBytes : panel_bytes),
        .bytes_per_step = divide_up(kStepBytes, passes),
    };
    for (int64_t pass = 0; pass < passes; pass++) {
      int64_t row = pass / kPassesPerTile * kProductRows;
      int64_t column = pass % kPassesPerTile * kLanes;
      with_constant<kProductRows>(smaller(rows_ - row, kProductRows), [&]<int Rows> {
        multiply_tile<Rows>(row, panel, column, ahead);
      });
      ahead.address += ahead.bytes_per_step * (panel_bytes / kStepBytes);
    }
  }

  // Multiplies some rows with two vectors of a panel's columns. The first starts at
  // `column`, and the second half a panel later.
  template <int Rows>
  __attribute__((noinline)) void multiply_tile(int64_t first_row, int64_t panel,
                                               int64_t column, Prefetcher ahead) const {
    const uint8_t* weights =
        weights_.data + panel * blocks_ * kBlockBytes + column * kStep;
    const int8_t* levels = levels_ + first_row * blocks_ * kBlock;
    const BlockScale* scales = scales_ + first_row * blocks_;
    for (int row = 0; row < Rows; row++) {
      for (int half = 0; half < 2; half++) {
        int64_t first = smaller(panel * kPanel + half * kPanel / 2, columns_ - 1);
        int64_t index = (first_row + row) * columns_ + first;
        __builtin_prefetch(y_ + index, 1);
        if (has_addend_) {
          __builtin_prefetch(addend_.data + index);
        }
      }
    }
    Floats results[Rows][2] = {};
    for (int64_t block = 0; block < blocks_; block++) {
      // The sums need the registers. This keeps the results in memory, where a compiler
      // would move them back and forth.
      asm volatile("" : : "r"(results) : "memory");
      Ints sums[Rows][2];
#pragma GCC unroll 12
      for (int row = 0; row < Rows; row++) {
        int32_t offset = scales[row].offset;
        sums[row][0] = sums[row][1] =
            Bits == 8 ? Ints{} + offset : start_nibbles(offset);
      }
#pragma GCC unroll 1
      for (int step = 0; step < kBlock; step += kStep) {
        ahead.next_step<kStepBytes>();
        add_step(sums, weights, levels + step);
        weights += kStepBytes;
      }
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        Floats weight_scales = repeat(1);
        if constexpr (Bits == 4) {
          int64_t index =
              (panel * blocks_ + block) * kPanel + half * kPanel / 2 + column;
          weight_scales = load_halves(block_scales_.data + index);
        }
#pragma GCC unroll 12
        for (int row = 0; row < Rows; row++) {
          Ints total = Bits == 8
                           ? sums[row][half]
                           : total_of_nibbles(sums[row][half], scales[row].offset);
          Floats scale = weight_scales * scales[row].scale;
          results[row][half] =
              multiply_add(to_floats(total), scale, results[row][half]);
        }
      }
      levels += kProductRows * kBlock;
      scales += kProductRows;
    }
    store_tile(results, first_row, panel * kPanel + column);
  }

  template <int Rows>
  __attribute__((always_inline)) static void add_step(Ints (&sums)[Rows][2],
                                                      const uint8_t* weights,
                                                      const int8_t* levels) {
    constexpr int32_t kLowNibbles = 0x0F0F0F0F;
    Ints halves[2] = {load<Ints>(weights)};
    if constexpr (Bits == 8) {
      halves[1] = load<Ints>(weights + kStepBytes / 2);
    } else {
      halves[1] = (halves[0] >> 4) & kLowNibbles;
      halves[0] &= kLowNibbles;
    }
#pragma GCC unroll 12
    for (int row = 0; row < Rows; row++) {
      Ints inputs = Ints{} + load<int32_t>(levels + row * kBlock);
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        Ints& sum = sums[row][half];
        sum = Bits == 8 ? add_bytes(sum, halves[half], inputs)
                        : add_nibbles(sum, halves[half], inputs);
      }
    }
  }

  template <int Rows>
  void store_tile(const Floats (&results)[Rows][2], int64_t first_row,
                  int64_t column) const {
    for (int half = 0; half < 2 && column < columns_; half++) {
      int64_t count = columns_ - column;
      Floats scales = load_up_to(column_scales_.data + column, count);
      for (int row = 0; row < Rows; row++) {
        int64_t index = (first_row + row) * columns_ + column;
        Floats addend =
            has_addend_ ? load_up_to(addend_.data + index, count) : Floats{};
        store_up_to(y_ + index, multiply_add(results[row][half], scales, addend),
                    count);
      }
      column += kPanel / 2;
    }
  }

  const MatMul& options_;
  Call& call_;
  const Tensor<float> x_;
  const Tensor<uint8_t> weights_;
  const Tensor<uint16_t> block_scales_;
  const Tensor<float> column_scales_;
  const Tensor<float> norm_weights_;
  const Tensor<float> addend_;
  const bool has_norm_ = norm_weights_.shape != kEmpty;
  const bool has_addend_ = addend_.shape != kEmpty;
  const int64_t rows_ = x_.shape.rows();
  const int64_t depth_ = x_.shape.last() / (options_.is_gated ? 2 : 1);
  const int64_t columns_ = column_scales_.shape.last();
  const int64_t blocks_ = divide_up(depth_, kBlock);
  const int64_t panels_ = divide_up(columns_, kPanel);
  float* y_ = nullptr;
  // The rounded input is [tiles, blocks, kProductRows, kBlock], and its scales are
  // [tiles, blocks, kProductRows].
  int8_t* levels_ = nullptr;
  BlockScale* scales_ = nullptr;
};

}  // namespace

MatMul::MatMul(Attributes& attributes)
    : bits(attributes.integer("bits")),
      rotation(attributes.integer("rotation")),
      is_gated(attributes.integer("gated")),
      epsilon(attributes.real("epsilon")) {
  attributes.require(bits == 4 || bits == 8, "bits: expected 4 or 8");
  attributes.require(rotation > 0 && !(rotation & (rotation - 1)),
                     "rotation: expected a power of two");
}

void MatMul::compute(Call& call) const {
  if (bits == 8) {
    Product<8>(*this, call).run();
  } else {
    Product<4>(*this, call).run();
  }
}
