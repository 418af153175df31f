#include "attention.h"

#include "attend.h"

namespace {

// These limits keep all arithmetic on sizes and positions from overflowing.
constexpr int64_t kMaxHeads = 1 << 20;
constexpr int64_t kMaxHeadSize = 1 << 14;
constexpr int64_t kMaxPosition = 1 << 30;

// Some consecutive queries of one sequence. Those of a cached head are numbered token
// by token.
struct Tile {
  int64_t first;
  int64_t count;
};

// One run of a layer's attention.
struct Layer {
  const Attention& options;
  Tensor<float> qkv;
  Tensor<uint8_t> cache;
  Tensor<int32_t> page_table;
  Tensor<int32_t> sequences;
  Tensor<int32_t> positions;
  Tensor<float> cos;
  Tensor<float> sin;

  int64_t tokens = qkv.shape.rows();
  int64_t all_heads = options.heads + 2 * options.cached_heads;
  int64_t group = options.heads / options.cached_heads;
  int64_t head_size = qkv.shape.last() / all_heads;
  int64_t width = round_up(head_size, kHeadMultiple);
  // A few dimensions of a key or value are far larger than the rest, and would take up
  // all levels. A Hadamard matrix of this size spreads them out before the rounding.
  int64_t rotation = width & -width;

  void check(Call& call) const {
    int64_t half = cos.shape.last();
    call.require(head_size > 0 && qkv.shape.last() % all_heads == 0,
                 "qkv: expected rows that hold all heads");
    call.require(head_size <= kMaxHeadSize, "qkv: its heads are too large");
    call.require(cache.shape.rank == 3 && cache.shape.last() == Entries::size(width),
                 "cache: its shape does not fit the size of a head");
    call.require(options.first_head + options.cached_heads <= cache.shape.sizes[1],
                 "cache: it lacks this layer's heads");
    call.require(reinterpret_cast<uintptr_t>(cache.data) % alignof(float) == 0,
                 "cache: expected it to be aligned for floats");
    call.require(page_table.shape.rank == 2, "page_table: expected two axes");
    call.require(sequences.shape == Shape{1, {tokens}},
                 "sequences: expected one for each token");
    call.require(positions.shape == sequences.shape,
                 "positions: expected one for each token");
    call.require(cos.shape.rank == 2 && cos.shape == sin.shape && half <= head_size / 2,
                 "cos and sin: expected two tables no wider than half a head");
    if (call.error()) {
      return;
    }
    int64_t table_width = page_table.shape.last();
    for (int64_t i = 0; i < page_table.shape.rows() * table_width; i++) {
      int64_t page = page_table.data[i];
      call.require(0 <= page && page < cache.shape.sizes[0],
                   "page_table: a page is outside the cache");
    }
    for (int64_t token = 0; token < tokens; token++) {
      int64_t sequence = sequences.data[token];
      int64_t position = positions.data[token];
      call.require(0 <= sequence && sequence < page_table.shape.rows(),
                   "sequences: one is outside the page table");
      call.require(0 <= position && position < kMaxPosition &&
                       position / kPageTokens < table_width,
                   "positions: one has no page");
      call.require(!half || position < cos.shape.rows(),
                   "positions: one is past the rotary tables");
    }
  }

  CachedHead cached_head(int64_t token, int64_t head) const {
    int64_t size = Entries::size(width);
    return {
        .origin = cache.data + (options.first_head + head) * size,
        .page_bytes = cache.shape.sizes[1] * size,
        .width = width,
        .pages = page_table.data + sequences.data[token] * page_table.shape.last(),
    };
  }

  // Copies a head of `qkv` to `target`, in the form in which the cache is read.
  void prepare_head(int64_t token, int64_t head, float factor, float* target) const {
    const float* x = qkv.data + (token * all_heads + head) * head_size;
    // A head's rows lie far apart, so the CPU would not foresee the next tile's.
    int64_t ahead = smaller(kTileQueries, tokens - 1 - token) * all_heads * head_size;
    for (int64_t i = 0; i < head_size; i += kCacheLine / sizeof(float)) {
      __builtin_prefetch(x + ahead + i);
    }
    store(target + width - kLanes, Floats{});
    store(target + width - kHeadMultiple, Floats{});
    for (int64_t i = 0; i < head_size; i += kLanes) {
      store(target + i, load_up_to(x + i, head_size - i) * factor);
    }
    bool is_value = head >= options.heads + options.cached_heads;
    int64_t half = is_value ? 0 : cos.shape.last();
    int64_t row = positions.data[token] * half;
    for (int64_t i = 0; i < half; i += kLanes) {
      Floats cosine = load_up_to(cos.data + row + i, half - i);
      Floats sine = load_up_to(sin.data + row + i, half - i);
      Floats low = load_up_to(target + i, half - i);
      Floats high = load_up_to(target + half + i, half - i);
      store_up_to(target + i, low * cosine - high * sine, half - i);
      store_up_to(target + half + i, high * cosine + low * sine, half - i);
    }
    hadamard(target, width, rotation);
  }

  // Writes the keys and values of the tokens whose first query is in the tile.
  void write_entries(Tile tile, int64_t head, float* scratch) const {
    float* key = scratch;
    float* value = scratch + width;
    int64_t stop = divide_up(tile.first + tile.count, group);
    for (int64_t token = divide_up(tile.first, group); token < stop; token++) {
      prepare_head(token, options.heads + head, 1, key);
      prepare_head(token, options.heads + options.cached_heads + head, 1, value);
      int32_t position = positions.data[token];
      cached_head(token, head).at(position).write(position % kPageTokens, key, value);
    }
  }

  void attend(Tile tile, int64_t head, float* scratch, float* y) const {
    // Two of our Hadamard matrices in a row multiply by their size.
    float undo = 1.0f / rotation;
    Query queries[kTileQueries];
    float* targets[kTileQueries];
    for (int64_t q = 0; q < tile.count; q++) {
      int64_t token = (tile.first + q) / group;
      int64_t query_head = head * group + (tile.first + q) % group;
      float* values = scratch + 2 * q * width;
      int8_t* levels = reinterpret_cast<int8_t*>(values + width);
      prepare_head(token, query_head, options.scale * undo, values);
      float size = level_size(values, width);
      int32_t sum = round_to_levels(values, width, size, levels);
      int32_t last = positions.data[token];
      int32_t first = options.window < 0 ? 0 : larger(last - options.window + 1, 0);
      // Its floats are no longer needed, so the result takes their place.
      queries[q] = {levels, size, sum, values, first, last};
      targets[q] = y + (token * options.heads + query_head) * head_size;
      for (int64_t i = 0; i < head_size; i += kCacheLine / sizeof(float)) {
        __builtin_prefetch(targets[q] + i, 1);
      }
    }
    CachedHead cached = cached_head(tile.first / group, head);
    with_constant<kTileQueries>(tile.count, [&]<int Count> {
      Attender<Count>(cached, queries, options.soft_cap).run();
    });
    for (int64_t q = 0; q < tile.count; q++) {
      hadamard(queries[q].result, width, rotation);
      for (int64_t i = 0; i < head_size; i += kLanes) {
        store_up_to(targets[q] + i, load<Floats>(queries[q].result + i) * undo,
                    head_size - i);
      }
    }
  }

  // Returns the number of tiles, and writes them to `tiles` unless that is null.
  int64_t split_into_tiles(Tile* tiles) const {
    int64_t count = 0;
    for (int64_t first = 0; first < tokens * group; count++) {
      int32_t sequence = sequences.data[first / group];
      int64_t limit = smaller(first + kTileQueries, tokens * group);
      int64_t stop = first + 1;
      while (stop < limit && sequences.data[stop / group] == sequence) {
        stop++;
      }
      if (tiles) {
        tiles[count] = {first, stop - first};
      }
      first = stop;
    }
    return count;
  }
};

}  // namespace

Attention::Attention(Attributes& attributes)
    : heads(attributes.integer("heads")),
      cached_heads(attributes.integer("cached_heads")),
      first_head(attributes.integer("first_head")),
      window(attributes.integer("window")),
      scale(attributes.real("scale")),
      soft_cap(attributes.real("soft_cap")) {
  attributes.require(0 < cached_heads && cached_heads <= heads && heads <= kMaxHeads &&
                         heads % cached_heads == 0,
                     "heads: expected a multiple of cached_heads");
  attributes.require(0 <= first_head && first_head <= kMaxHeads,
                     "first_head: it is out of range");
  attributes.require(window == -1 || window > 0, "window: expected -1, or above 0");
  attributes.require(soft_cap >= 0, "soft_cap: expected 0 or above");
}

void Attention::compute(Call& call) const {
  Layer layer = {
      .options = *this,
      .qkv = call.input<float>(0),
      .cache = call.input<uint8_t>(1),
      .page_table = call.input<int32_t>(2),
      .sequences = call.input<int32_t>(3),
      .positions = call.input<int32_t>(4),
      .cos = call.input<float>(5),
      .sin = call.input<float>(6),
  };
  layer.check(call);
  if (call.error()) {
    return;
  }
  int64_t tile_count = layer.split_into_tiles(nullptr);
  int64_t tasks = cached_heads * tile_count;
  int64_t tile_bytes = round_up(tile_count * sizeof(Tile), kCacheLine);
  // Each query of a task needs room for itself and for its result.
  int64_t task_floats = 2 * kTileQueries * layer.width;
  float* y = call.output<float>(0, layer.qkv.shape.with_last(heads * layer.head_size));
  uint8_t* scratch = call.scratch(tile_bytes + tasks * task_floats * sizeof(float));
  if (call.error() || !tasks) {
    return;
  }
  Tile* tiles = reinterpret_cast<Tile*>(scratch);
  float* floats = reinterpret_cast<float*>(scratch + tile_bytes);
  layer.split_into_tiles(tiles);
  // A thread takes consecutive tasks. Those have the same head, which stays in its
  // cache.
  call.parallel_for(tasks, [&](int64_t task) {
    layer.write_entries(tiles[task % tile_count], task / tile_count,
                        floats + task * task_floats);
  });
  call.parallel_for(tasks, [&](int64_t task) {
    layer.attend(tiles[task % tile_count], task / tile_count,
                 floats + task * task_floats, y);
  });
}
