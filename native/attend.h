// The attention of a few queries to one cached head, with a softmax that runs along.

#pragma once

#include "pages.h"

// This many queries share each read of the cache.
constexpr int kTileQueries = 6;

struct Query {
  // The query is scaled already, and rounded to 8 bits as the keys are.
  const int8_t* levels;
  float level_size;
  int32_t sum_of_levels;
  // This gets the weighted mean of the cached values.
  float* result;
  // It attends to these positions, and to those in between.
  int32_t first;
  int32_t last;
};

// The keys are taken in spans that start at fixed positions, and a key that a query
// cannot see adds exactly zero. So a query's result is the same in any tile.
template <int Count>
class Attender {
 public:
  Attender(const CachedHead& head, const Query* queries, float soft_cap)
      : head_(head), queries_(queries), soft_cap_(soft_cap) {
    for (int q = 0; q < Count; q++) {
      first_ = smaller(first_, queries[q].first);
      last_ = larger(last_, queries[q].last);
      highest_[q] = repeat(-__FLT_MAX__);
      memset(queries[q].result, 0, head.width * sizeof(float));
    }
  }

  void run() {
    for (int64_t span = first_ / kSpan * kSpan; span <= last_; span += kSpan) {
      start_ = larger(span, first_ / kGroup * kGroup);
      stop_ = smaller(span + kSpan, round_up(last_ + 1, kPageTokens));
      for (int64_t position = start_; position < stop_; position += kGroup) {
        score_group(position);
      }
      for (int q = 0; q < Count; q++) {
        to_weights(q);
      }
      for (int64_t offset = 0; offset < head_.width; offset += kGroup) {
        int64_t vectors = smaller(head_.width - offset, kGroup) / kLanes;
        with_constant<kAttentionVectors>(
            vectors, [&]<int Vectors> { add_values<Vectors>(offset); });
      }
    }
    for (int q = 0; q < Count; q++) {
      Floats factor = 1 / sum_of_lanes(totals_[q]);
      for (int64_t i = 0; i < head_.width; i += kLanes) {
        store(queries_[q].result + i, load<Floats>(queries_[q].result + i) * factor);
      }
    }
  }

 private:
  static constexpr int kSpan = 256;
  // The registers hold this many scores, or dimensions of a result, for each query.
  static constexpr int kGroup = kAttentionVectors * kLanes;
  // A score this far below the highest is taken as no weight. Its tiny weight would
  // lead to subnormal floats, which are slow.
  static constexpr float kNegligible = -50;

  // Past the last key, this gives the last page again. No query sees those positions.
  Entries entries_at(int64_t position) const {
    return head_.at(smaller(position, last_));
  }

  void score_group(int64_t position) {
    const uint8_t* keys[kAttentionVectors];
    const float* scales[kAttentionVectors];
    const uint8_t* ahead[kAttentionVectors];
    for (int v = 0; v < kAttentionVectors; v++) {
      int64_t first = position + v * kLanes;
      keys[v] = entries_at(first).keys() + first % kPageTokens * kStep;
      scales[v] = entries_at(first).key_scales() + first % kPageTokens;
      ahead[v] = entries_at(first + kGroup).bytes;
    }
    Ints sums[Count][kAttentionVectors];
#pragma GCC unroll 6
    for (int q = 0; q < Count; q++) {
#pragma GCC unroll 4
      for (int v = 0; v < kAttentionVectors; v++) {
        sums[q][v] = Ints{} - kByteOffset * queries_[q].sum_of_levels;
      }
    }
    for (int64_t i = 0; i < head_.width; i += kStep) {
      Ints key[kAttentionVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kAttentionVectors; v++) {
        key[v] = load<Ints>(keys[v] + i * kPageTokens);
      }
      // The pages lie apart, so the CPU would not foresee the next. This covers their
      // keys and their values.
#pragma GCC unroll 4
      for (int v = 0; v < kAttentionVectors; v += kPageTokens / kLanes) {
        __builtin_prefetch(ahead[v] + 2 * i * kPageTokens, 0, 2);
        __builtin_prefetch(ahead[v] + 2 * i * kPageTokens + kCacheLine, 0, 2);
      }
#pragma GCC unroll 6
      for (int q = 0; q < Count; q++) {
        Ints query = Ints{} + load<int32_t>(queries_[q].levels + i);
#pragma GCC unroll 4
        for (int v = 0; v < kAttentionVectors; v++) {
          sums[q][v] = add_bytes(sums[q][v], key[v], query);
        }
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < Count; q++) {
#pragma GCC unroll 4
      for (int v = 0; v < kAttentionVectors; v++) {
        Floats scale = load<Floats>(scales[v]) * queries_[q].level_size;
        store(&scores_[q][position - start_ + v * kLanes],
              to_floats(sums[q][v]) * scale);
      }
    }
  }

  // Turns a query's scores into the weights of the values' levels.
  void to_weights(int q) {
    float* scores = scores_[q];
    Floats highest = highest_[q];
    for (int64_t i = 0; i < stop_ - start_; i += kLanes) {
      Floats score = load<Floats>(scores + i);
      if (soft_cap_ > 0) {
        score = soft_cap_ - 2 * soft_cap_ / (exponential(score * (2 / soft_cap_)) + 1);
      }
      Ints positions = lane_numbers() + static_cast<int32_t>(start_ + i);
      Ints is_seen = (positions >= queries_[q].first) & (positions <= queries_[q].last);
      score = is_seen ? score : repeat(-__builtin_inff());
      highest = score > highest ? score : highest;
      store(scores + i, score);
    }
    highest = max_of_lanes(highest);
    Floats change = highest_[q] - highest;
    decays_[q] = change < kNegligible ? Floats{} : exponential(change);
    highest_[q] = highest;
    Floats total = totals_[q] * decays_[q];
    for (int64_t i = 0; i < stop_ - start_; i += kLanes) {
      Floats below = load<Floats>(scores + i) - highest;
      Floats weight = below < kNegligible ? Floats{} : exponential(below);
      total += weight;
      // A slot that was not written may have any scale, so a product would not do.
      const float* scales = head_.at(start_ + i).value_scales() + i % kPageTokens;
      store(scores + i, below < kNegligible ? Floats{} : weight * load<Floats>(scales));
    }
    totals_[q] = total;
  }

  template <int Vectors>
  void add_values(int64_t offset) {
    Floats sums[Count][Vectors];
#pragma GCC unroll 6
    for (int q = 0; q < Count; q++) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; v++) {
        sums[q][v] =
            load<Floats>(queries_[q].result + offset + v * kLanes) * decays_[q];
      }
    }
    for (int64_t page = start_; page < stop_; page += kPageTokens) {
      const int8_t* values = head_.at(page).values() + offset;
#pragma GCC unroll 1
      for (int token = 0; token < kPageTokens; token++) {
        Floats value[Vectors];
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; v++) {
          value[v] = load_bytes(values + token * head_.width + v * kLanes);
        }
#pragma GCC unroll 6
        for (int q = 0; q < Count; q++) {
          Floats weight = repeat(scores_[q][page - start_ + token]);
#pragma GCC unroll 4
          for (int v = 0; v < Vectors; v++) {
            sums[q][v] = multiply_add(value[v], weight, sums[q][v]);
          }
        }
      }
    }
#pragma GCC unroll 6
    for (int q = 0; q < Count; q++) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; v++) {
        store(queries_[q].result + offset + v * kLanes, sums[q][v]);
      }
    }
  }

  const CachedHead head_;
  const Query* queries_;
  const float soft_cap_;
  // Some query sees each of these two positions, and none sees one beyond them.
  int64_t first_ = INT64_MAX;
  int64_t last_ = 0;
  // The part of the current span that is worked on.
  int64_t start_ = 0;
  int64_t stop_ = 0;
  // These are each query's highest score so far, the sums of its weights relative to
  // that, and the factor by which the current span has lowered the earlier weights.
  Floats highest_[Count];
  Floats totals_[Count] = {};
  Floats decays_[Count];
  alignas(kCacheLine) float scores_[Count][kSpan];
};
