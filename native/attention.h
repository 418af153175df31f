// PagedInt8Attention writes its tokens' keys and values into a paged cache of 8 bits,
// and has each token attend to its own sequence up to itself. The tokens may belong to
// any sequences. A token's result depends neither on the run's other tokens nor on the
// threads.
//
// The inputs are:
//   qkv         [..., (heads + 2 * cached_heads) * head size], with a row for each
//   token cache       [pages, heads of all layers, bytes of a head in a page], which it
//   changes page_table  [sequences, pages of the longest] sequences   [tokens], each
//   token's row in the page table positions   [tokens] cos, sin    [positions, half of
//   the dimensions that are rotary], or empty

#pragma once

#include "call.h"

struct Attention {
  static constexpr const char* kName = "PagedInt8Attention";
  static constexpr ort::ElementType kInputs[] = {ort::kFloat, ort::kUint8, ort::kInt32,
                                                 ort::kInt32, ort::kInt32, ort::kFloat,
                                                 ort::kFloat};

  explicit Attention(Attributes& attributes);
  void compute(Call& call) const;

  int64_t heads;
  int64_t cached_heads;
  // Where this layer's heads start in a page.
  int64_t first_head;
  // How many tokens each attends to, with itself, or -1 for all.
  int64_t window;
  float scale;
  // A tanh limits the scores to this size, unless it is 0.
  float soft_cap;
};
