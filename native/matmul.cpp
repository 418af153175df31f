#include "matmul.h"

#include "vectors.h"

namespace {

// A panel is this many columns of the weights. A block is this many of a panel's rows.
constexpr int kPanel = 32;
constexpr int kBlock = 32;
// One instruction multiplies this many consecutive rows of each column.
constexpr int kStep = 4;
constexpr int kNibbleOffset = 8;
// A deeper sum could overflow 32 bits.
constexpr int64_t kMaxDepth = 65536;
constexpr int kRowsPerRounding = 4;

// What is known of the inputs that share a scale.
struct Group {
  float scale;
  int32_t sum;
};

// One product. Its rows are taken in tiles of kProductRows.
struct Product {
  const MatMul& options;
  const float* x;
  const uint8_t* weights;
  const uint16_t* block_scales;
  const float* column_scales;
  float* y;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t blocks;
  int64_t groups_per_row;
  // The rounded inputs are [tiles, blocks, kProductRows, kBlock], and their groups are
  // [tiles, groups_per_row, kProductRows].
  int8_t* levels;
  Group* groups;
};

// Writes a row of the input to `values`, gated and rotated, and padded with zeros.
void prepare_row(const Product& product, int64_t row, float* values) {
  int64_t depth = product.depth;
  bool is_gated = product.options.is_gated;
  const float* x = product.x + row * depth * (is_gated ? 2 : 1);
  int64_t padded = product.blocks * kBlock;
  memset(values + padded - kBlock, 0, kBlock * sizeof(float));
  for (int64_t i = 0; i < depth; i += kLanes) {
    Floats part = load_up_to(x + i, depth - i);
    if (is_gated) {
      part = part / (1 + exponential(-part)) * load_up_to(x + depth + i, depth - i);
    }
    store(values + i, part);
  }
  hadamard(values, padded, product.options.rotation);
}

void round_row(const Product& product, int64_t row, const float* values) {
  int64_t tile = row / kProductRows;
  int64_t place = row % kProductRows;
  int8_t* levels =
      product.levels + (tile * product.blocks * kProductRows + place) * kBlock;
  Group* groups = product.groups + tile * product.groups_per_row * kProductRows + place;
  int64_t size = product.blocks / product.groups_per_row * kBlock;
  float normaliser = 1 / __builtin_sqrtf(product.options.rotation);
  for (int64_t group = 0; group < product.groups_per_row; group++) {
    float scale = level_size(values + group * size, size);
    float factor = levels_per_unit(scale);
    Floats sum = {};
    for (int64_t i = group * size; i < (group + 1) * size; i += kLanes) {
      Ints rounded = nearest(load<Floats>(values + i) * factor);
      store_bytes(levels + i / kBlock * kProductRows * kBlock + i % kBlock, rounded);
      sum += to_floats(rounded);
    }
    // The sum is exact, as it stays below 2 to the 24. Only with a NaN can it be more.
    int32_t total = factor > 0 ? nearest(sum_of_lanes(sum))[0] : 0;
    groups[group * kProductRows] = {scale * normaliser, total};
  }
}

// Asks for weights before they are needed, at an even pace during a tile's work.
struct Prefetcher {
  uintptr_t address;
  int64_t bytes_per_block;

  void next_block() {
    for (int64_t offset = 0; offset < bytes_per_block; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, PF_HINT);
    }
    address += bytes_per_block;
  }
};

// Some rows of the input, and two vectors of a panel's columns. The second vector lies
// half a panel after the first.
struct Tile {
  const int8_t* levels;
  const Group* groups;
  const uint8_t* weights;
  const uint16_t* block_scales;
  int64_t blocks;
  Prefetcher ahead;
};

Ints four_inputs(const int8_t* levels, int row, int step) {
  return Ints{} + load<int32_t>(levels + row * kBlock + step * kStep);
}

template <int Rows>
void multiply_bytes(Tile tile, Floats (&results)[Rows][2]) {
  constexpr int kStepBytes = kPanel * kStep;
  Ints sums[Rows][2] = {};
  for (int64_t block = 0; block < tile.blocks; block++) {
    tile.ahead.next_block();
#pragma GCC unroll 1
    for (int step = 0; step < kBlock / kStep; step++) {
      Ints first = load<Ints>(tile.weights);
      Ints second = load<Ints>(tile.weights + kStepBytes / 2);
      tile.weights += kStepBytes;
#pragma GCC unroll 12
      for (int row = 0; row < Rows; row++) {
        Ints inputs = four_inputs(tile.levels, row, step);
        sums[row][0] = add_bytes(sums[row][0], first, inputs);
        sums[row][1] = add_bytes(sums[row][1], second, inputs);
      }
    }
    tile.levels += kProductRows * kBlock;
  }
#pragma GCC unroll 12
  for (int row = 0; row < Rows; row++) {
    Group group = tile.groups[row];
    for (int half = 0; half < 2; half++) {
      Ints exact = sums[row][half] - kByteOffset * group.sum;
      results[row][half] = to_floats(exact) * group.scale;
    }
  }
}

template <int Rows>
void multiply_nibbles(Tile tile, Floats (&results)[Rows][2]) {
  constexpr int kStepBytes = kPanel * kStep / 2;
  constexpr int32_t kLowNibbles = 0x0F0F0F0F;
  for (int64_t block = 0; block < tile.blocks; block++) {
    tile.ahead.next_block();
    Ints sums[Rows][2] = {};
#pragma GCC unroll 1
    for (int step = 0; step < kBlock / kStep; step++) {
      Ints both = load<Ints>(tile.weights);
      Ints first = both & kLowNibbles;
      Ints second = (both >> 4) & kLowNibbles;
      tile.weights += kStepBytes;
#pragma GCC unroll 12
      for (int row = 0; row < Rows; row++) {
        Ints inputs = four_inputs(tile.levels, row, step);
        sums[row][0] = add_nibbles(sums[row][0], first, inputs);
        sums[row][1] = add_nibbles(sums[row][1], second, inputs);
      }
    }
    const uint16_t* halves = tile.block_scales + block * kPanel;
    Floats scales[] = {load_halves(halves), load_halves(halves + kPanel / 2)};
#pragma GCC unroll 12
    for (int row = 0; row < Rows; row++) {
      Group group = tile.groups[row];
      for (int half = 0; half < 2; half++) {
        Ints exact = total_of_nibbles(sums[row][half]) - kNibbleOffset * group.sum;
        Floats scale = scales[half] * group.scale;
        results[row][half] = multiply_add(to_floats(exact), scale, results[row][half]);
      }
    }
    tile.levels += kProductRows * kBlock;
    tile.groups += kProductRows;
  }
}

template <int Rows>
void multiply_tile(const Product& product, const Tile& tile, int64_t first_row,
                   int64_t first_column) {
  Floats results[Rows][2] = {};
  if (product.options.bits == 8) {
    multiply_bytes(tile, results);
  } else {
    multiply_nibbles(tile, results);
  }
  for (int half = 0; half < 2; half++) {
    int64_t column = first_column + half * kPanel / 2;
    int64_t count = product.columns - column;
    if (count <= 0) {
      return;
    }
    Floats scales = load_up_to(product.column_scales + column, count);
    for (int row = 0; row < Rows; row++) {
      float* y = product.y + (first_row + row) * product.columns + column;
      store_up_to(y, results[row][half] * scales, count);
    }
  }
}

// A panel stays in the cache for all rows, and the next one is fetched meanwhile.
void multiply_panel(const Product& product, int64_t panel) {
  constexpr int kPassesPerTile = kPanel / 2 / kLanes;
  int64_t blocks = product.blocks;
  int64_t block_bytes = kPanel * kBlock * product.options.bits / 8;
  const uint8_t* weights = product.weights + panel * blocks * block_bytes;
  int64_t passes = divide_up(product.rows, kProductRows) * kPassesPerTile;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(weights) +
                    (passes == 1 ? PF_DIST : blocks * block_bytes);
  int64_t pace = divide_up(block_bytes, passes);
  for (int64_t pass = 0; pass < passes; pass++) {
    int64_t row = pass / kPassesPerTile * kProductRows;
    int64_t column = pass % kPassesPerTile * kLanes;
    Tile tile = {
        .levels = product.levels + row * blocks * kBlock,
        .groups = product.groups + row * product.groups_per_row,
        .weights = weights + column * kStep,
        .block_scales = nullptr,
        .blocks = blocks,
        .ahead = {ahead + pass * pace * blocks, pace},
    };
    if (product.options.bits == 4) {
      tile.block_scales = product.block_scales + panel * blocks * kPanel + column;
    }
    with_constant<kProductRows>(
        smaller(product.rows - row, kProductRows), [&]<int Rows> {
          multiply_tile<Rows>(product, tile, row, panel * kPanel + column);
        });
  }
}

}  // namespace

MatMul::MatMul(Attributes& attributes)
    : bits(attributes.integer("bits")),
      rotation(attributes.integer("rotation")),
      is_gated(attributes.integer("gated")) {
  attributes.require(bits == 4 || bits == 8, "bits: expected 4 or 8");
  attributes.require(rotation > 0 && !(rotation & (rotation - 1)),
                     "rotation: expected a power of two");
}

void MatMul::compute(Call& call) const {
  auto x = call.input<float>(0);
  auto weights = call.input<uint8_t>(1);
  auto block_scales = call.input<uint16_t>(2);
  auto column_scales = call.input<float>(3);
  int64_t depth = x.shape.last() / (is_gated ? 2 : 1);
  int64_t columns = column_scales.shape.last();
  int64_t blocks = divide_up(depth, kBlock);
  int64_t panels = divide_up(columns, kPanel);
  call.require(0 < depth && depth <= kMaxDepth, "x: expected a depth from 1 to 65536");
  call.require(!is_gated || x.shape.last() % 2 == 0, "x: expected two equal halves");
  call.require(depth % rotation == 0, "x: expected a multiple of the rotation's size");
  call.require(column_scales.shape.rank == 1, "column_scales: expected one axis");
  call.require(weights.shape == Shape{3, {panels, blocks, kPanel * kBlock * bits / 8}},
               "weights: their shape fits neither x nor column_scales");
  Shape of_scales = bits == 4 ? Shape{3, {panels, blocks, kPanel}} : Shape{1, {0}};
  if (!call.require(block_scales.shape == of_scales,
                    "block_scales: their shape does not fit the weights")) {
    return;
  }

  int64_t rows = x.shape.rows();
  int64_t groups_per_row = bits == 4 ? blocks : 1;
  int64_t roundings = divide_up(rows, kRowsPerRounding);
  int64_t padded_rows = round_up(rows, kProductRows);
  int64_t level_bytes = padded_rows * blocks * kBlock;
  int64_t value_bytes = roundings * blocks * kBlock * sizeof(float);
  int64_t group_bytes = padded_rows * groups_per_row * sizeof(Group);
  float* y = call.output<float>(0, x.shape.with_last(columns));
  uint8_t* scratch = call.scratch(level_bytes + value_bytes + group_bytes);
  if (call.error() || !rows) {
    return;
  }
  Product product = {
      .options = *this,
      .x = x.data,
      .weights = weights.data,
      .block_scales = block_scales.data,
      .column_scales = column_scales.data,
      .y = y,
      .rows = rows,
      .columns = columns,
      .depth = depth,
      .blocks = blocks,
      .groups_per_row = groups_per_row,
      .levels = reinterpret_cast<int8_t*>(scratch),
      .groups = reinterpret_cast<Group*>(scratch + level_bytes + value_bytes),
  };
  call.parallel_for(roundings, [&](int64_t task) {
    float* values =
        reinterpret_cast<float*>(scratch + level_bytes) + task * blocks * kBlock;
    int64_t first = task * kRowsPerRounding;
    for (int64_t row = first; row < smaller(first + kRowsPerRounding, rows); row++) {
      prepare_row(product, row, values);
      round_row(product, row, values);
    }
  });
  call.parallel_for(panels, [&](int64_t panel) { multiply_panel(product, panel); });
}
