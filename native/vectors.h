// Arithmetic on vectors, for whichever instruction set this library is compiled for.

#pragma once

#include <string.h>

#ifdef __AVX512VNNI__
#include "avx512_vnni.h"
#else
#include "avx2.h"
#endif

// The largest magnitude of a value in 8 bits.
constexpr float kLargestLevel = 127;
// One instruction multiplies this many consecutive levels in each lane.
constexpr int kStep = 4;

template <typename Vector, typename Element>
Vector load(const Element* source) {
  Vector values;
  memcpy(&values, source, sizeof values);
  return values;
}

inline void store(float* target, Floats values) {
  memcpy(target, &values, sizeof values);
}

// These two touch no more than `count` values. The other lanes are loaded as zeros.
inline Floats load_up_to(const float* source, int64_t count) {
  if (count >= kLanes) {
    return load<Floats>(source);
  }
  Floats values = {};
  memcpy(&values, source, count * sizeof(float));
  return values;
}

inline void store_up_to(float* target, Floats values, int64_t count) {
  if (count >= kLanes) {
    store(target, values);
  } else {
    memcpy(target, &values, count * sizeof(float));
  }
}

inline Floats repeat(float value) {
  return value - Floats{};
}

inline Floats to_floats(Ints values) {
  return __builtin_convertvector(values, Floats);
}

inline Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                         8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// In each of these two, every lane ends up with the result.
inline Floats sum_of_lanes(Floats values) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    values += permute(values, lane_numbers() ^ distance);
  }
  return values;
}

template <typename Vector>
Vector max_of_lanes(Vector values) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    Vector other = (Vector)permute((Floats)values, lane_numbers() ^ distance);
    values = other > values ? other : values;
  }
  return values;
}

// Gives exactly 1 for 0, and NaN for NaN.
inline Floats exponential(Floats x) {
  // Within these bounds, the result is a normal float.
  x = x < -87.0f ? repeat(-87) : x;
  x = x > 87.0f ? repeat(87) : x;
  constexpr float kLogOfTwo = 0.693147181f;
  Ints power = nearest(x * (1 / kLogOfTwo));
  Floats rest = multiply_add(to_floats(power), repeat(-kLogOfTwo), x);
  // The rest is small, so Taylor's series ends soon.
  constexpr float kTerms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 1 / 2.0f, 1, 1};
  Floats series = repeat(1 / 720.0f);
  for (float term : kTerms) {
    series = multiply_add(series, rest, repeat(term));
  }
  return series * (Floats)(((power + 127) & 255) << 23);
}

inline float sum_of_squares(const float* values, int64_t count) {
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats own = load_up_to(values + i, count - i);
    sums = multiply_add(own, own, sums);
  }
  return sum_of_lanes(sums)[0];
}

// Multiplies each group of `size` values by the Hadamard matrix of ones and minus ones.
// `size` is a power of two, and `count` is a multiple of it and of the lanes.
inline void hadamard(float* values, int64_t count, int64_t size) {
  for (int64_t i = 0; i < count && size > 1; i += kLanes) {
    Floats own = load<Floats>(values + i);
#pragma GCC unroll 4
    for (int distance = 1; distance < kLanes; distance *= 2) {
      if (distance < size) {
        Floats signs = (lane_numbers() & distance) == 0 ? repeat(1) : repeat(-1);
        own = multiply_add(own, signs, permute(own, lane_numbers() ^ distance));
      }
    }
    store(values + i, own);
  }
  for (int64_t distance = kLanes; distance < size; distance *= 2) {
    for (int64_t group = 0; group < count; group += 2 * distance) {
      for (int64_t i = group; i < group + distance; i += kLanes) {
        Floats first = load<Floats>(values + i);
        Floats second = load<Floats>(values + i + distance);
        store(values + i, first + second);
        store(values + i + distance, first - second);
      }
    }
  }
}

// Returns the value of one level, if these values are rounded to 8 bits. A NaN among
// them makes it NaN, and so reaches the results.
inline float level_size(const float* values, int64_t count) {
  // As integers, magnitudes keep their order, and NaN is above them all.
  Ints largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Ints magnitudes = load<Ints>(values + i) & INT32_MAX;
    largest = magnitudes > largest ? magnitudes : largest;
  }
  return ((Floats)max_of_lanes(largest))[0] / kLargestLevel;
}

// Returns the factor that turns values into levels. Values too small for one become 0.
inline float levels_per_unit(float level_size) {
  return level_size >= __FLT_MIN__ ? 1 / level_size : 0;
}

// Rounds values to 8 bits, given their `level_size`. A product with unsigned levels
// needs the sum that this returns, to make up for their offset.
inline int32_t round_to_levels(const float* values, int64_t count, float size,
                               int8_t* levels) {
  float factor = levels_per_unit(size);
  Floats sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    Ints rounded = nearest(load<Floats>(values + i) * factor);
    store_bytes(levels + i, rounded);
    sum += to_floats(rounded);
  }
  return factor > 0 ? nearest(sum_of_lanes(sum))[0] : 0;
}
