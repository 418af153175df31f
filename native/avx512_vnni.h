// The vector instructions of AVX-512 with VNNI, which has 32 registers of 16 lanes.

#pragma once

#include <immintrin.h>
#include <stdint.h>

constexpr int kLanes = 16;
// These tiles fill the registers.
constexpr int kProductRows = 12;
constexpr int kHalfProductRows = 12;
constexpr int kAttentionVectors = 4;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm512_fmadd_ps(a, b, sum);
}

inline Floats permute(Floats values, Ints lanes) {
  return _mm512_permutexvar_ps((__m512i)lanes, values);
}

inline Ints nearest(Floats values) {
  return (Ints)_mm512_cvtps_epi32(values);
}

inline Floats load_bytes(const int8_t* source) {
  __m128i bytes = _mm_loadu_si128((const __m128i*)source);
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

inline Floats load_halves(const uint16_t* source) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)source));
}

inline void store_bytes(int8_t* target, Ints values) {
  _mm_storeu_si128((__m128i*)target, _mm512_cvtsepi32_epi8((__m512i)values));
}

// In the products below, each lane has four unsigned weights and four signed inputs.

// `add_bytes` takes each weight as this much higher than it is.
constexpr int kByteOffset = 128;

inline Ints add_bytes(Ints sums, Ints weights, Ints inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}

// These three are for weights of 4 bits, and for at most 8 additions. The first and the
// last must get the same `offset`, which is added to the total.
inline Ints start_nibbles(int32_t offset) {
  return Ints{} + offset;
}

inline Ints add_nibbles(Ints sums, Ints weights, Ints inputs) {
  return add_bytes(sums, weights, inputs);
}

inline Ints total_of_nibbles(Ints sums, int32_t) {
  return sums;
}
