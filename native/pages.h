// The layout of the KV cache. native/pages.py in the Python package has its sizes.

#pragma once

#include "call.h"
#include "vectors.h"

constexpr int kPageTokens = 16;
// A head is padded with zeros to a multiple of this.
constexpr int kHeadMultiple = 16;

// One head's entries in one page, for a head that is padded to `width`. Each token's
// key and value have a scale of their own.
struct Entries {
  uint8_t* bytes;
  int64_t width;

  static int64_t size(int64_t width) {
    return 2 * kPageTokens * (width + sizeof(float));
  }

  // The keys are [width, kPageTokens], so that one vector has several tokens.
  int8_t* keys() const {
    return reinterpret_cast<int8_t*>(bytes);
  }

  float* key_scales() const {
    return reinterpret_cast<float*>(bytes + kPageTokens * width);
  }

  float* value_scales() const {
    return key_scales() + kPageTokens;
  }

  // The values are [kPageTokens, width].
  int8_t* values() const {
    return reinterpret_cast<int8_t*>(value_scales() + kPageTokens);
  }

  void write(int token, const float* key, const float* value) const {
    key_scales()[token] = level_size(key, width);
    value_scales()[token] = level_size(value, width);
    float key_factor = levels_per_unit(key_scales()[token]);
    float value_factor = levels_per_unit(value_scales()[token]);
    for (int64_t i = 0; i < width; i += kLanes) {
      store_bytes(values() + token * width + i,
                  nearest(load<Floats>(value + i) * value_factor));
      int8_t levels[kLanes];
      store_bytes(levels, nearest(load<Floats>(key + i) * key_factor));
      int8_t* column = keys() + i * kPageTokens + token;
      for (int lane = 0; lane < kLanes; lane++) {
        column[lane * kPageTokens] = levels[lane];
      }
    }
  }
};

// One head's entries in all pages of one sequence.
struct CachedHead {
  // This is where the head lies in page 0 of the cache.
  uint8_t* origin;
  int64_t page_bytes;
  int64_t width;
  const int32_t* pages;

  Entries at(int64_t position) const {
    return {origin + pages[position / kPageTokens] * page_bytes, width};
  }
};
