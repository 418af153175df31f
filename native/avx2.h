// The vector instructions of AVX2, which has 16 registers of 8 lanes.
// avx512_vnni.h has the same names.

#pragma once

#include <immintrin.h>
#include <stdint.h>

constexpr int kLanes = 8;
constexpr int kProductRows = 4;
constexpr int kHalfProductRows = 3;
constexpr int kAttentionVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm256_fmadd_ps(a, b, sum);
}

inline Floats permute(Floats values, Ints lanes) {
  return _mm256_permutevar8x32_ps(values, (__m256i)lanes);
}

inline Ints nearest(Floats values) {
  return (Ints)_mm256_cvtps_epi32(values);
}

inline Floats load_bytes(const int8_t* source) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}

inline Floats load_halves(const uint16_t* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)source));
}

inline void store_bytes(int8_t* target, Ints values) {
  __m128i low = _mm256_castsi256_si128((__m256i)values);
  __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
  __m128i words = _mm_packs_epi32(low, high);
  _mm_storeu_si64(target, _mm_packs_epi16(words, words));
}

inline Ints add_pairs(__m256i words) {
  return (Ints)_mm256_madd_epi16(words, _mm256_set1_epi16(1));
}

constexpr int kByteOffset = 0;

// AVX2 adds two products in 16 bits, which weights up to 255 would overflow. So this
// centres each weight, and moves its sign to the input.
inline Ints add_bytes(Ints sums, Ints weights, Ints inputs) {
  __m256i centred = _mm256_xor_si256((__m256i)weights, _mm256_set1_epi8(-128));
  __m256i with_signs = _mm256_sign_epi8((__m256i)inputs, centred);
  return sums + add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), with_signs));
}

// The sums stay in 16 bits, which hold 8 pairs of such products.
inline Ints start_nibbles(int32_t) {
  return Ints{};
}

inline Ints add_nibbles(Ints sums, Ints weights, Ints inputs) {
  __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
  return (Ints)_mm256_add_epi16((__m256i)sums, pairs);
}

inline Ints total_of_nibbles(Ints sums, int32_t offset) {
  return add_pairs((__m256i)sums) + offset;
}
