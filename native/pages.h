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

  // The keys are [width / kStep, kPageTokens, kStep], so that one vector has several
  // tokens. They are unsigned, with 128 for zero.
  uint8_t* keys() const {
    return bytes;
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
    value_scales()[token] = level_size(value, width);
    round_to_levels(value, width, value_scales()[token], values() + token * width);
    key_scales()[token] = level_size(key, width);
    float factor = levels_per_unit(key_scales()[token]);
    for (int64_t i = 0; i < width; i += kLanes) {
      int8_t levels[kLanes];
      store_bytes(levels, nearest(load<Floats>(key + i) * factor));
      for (int lane = 0; lane < kLanes; lane += kStep) {
        uint32_t step = load<uint32_t>(levels + lane) ^ 0x80808080;
        memcpy(keys() + (i + lane) * kPageTokens + token * kStep, &step, kStep);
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
