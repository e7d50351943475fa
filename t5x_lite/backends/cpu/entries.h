// How keys and values are stored, and writing them.
#pragma once

#include <type_traits>

#include "thread_pool.h"
#include "tiles.h"

// Queries and new entries are [batch, tokens, heads, dim].
// The cache is [batch, heads, entries, EntryItems(dim)].
struct HeadsShape {
  int64_t batch, tokens, heads, dim, entries;
};

template <typename Format>
constexpr bool kIsInt8 = std::is_same_v<Format, Int8>;

// An int8 entry is rounded as a row of weights is, and its scale follows it. Only keys can be int8.
template <typename Format>
constexpr int64_t EntryItems(int64_t dim) {
  return kIsInt8<Format> ? RoundUp(dim, kDepthMultiple) + sizeof(float) : dim;
}

// `row` is working memory, with room for the padded entry.
template <typename Format>
INLINE void WriteEntry(const float* from, int64_t dim, float* row, typename Format::Item* to) {
  if constexpr (kIsInt8<Format>) {
    int64_t depth = RoundUp(dim, kDepthMultiple);
    for (int64_t at = 0; at < depth; at += kLanes) {
      Store(row + at, LoadSome(from + std::min(at, dim), dim - at));
    }
    Store(to + depth, Format::EncodeWeights(row, depth, reinterpret_cast<Word*>(to)));
  } else {
    for (int64_t at = 0; at < dim; at += kLanes) {
      Format::Write(to + at, dim - at, LoadSome(from + at, dim - at));
    }
  }
}

// Each row starts at its offset, or with none at 0. What does not fit is dropped.
template <typename Format>
void WriteEntries(HeadsShape shape, const float* from, const int32_t* offsets,
                  typename Format::Item* cache) {
  constexpr int64_t kBlockTokens = 16;
  int64_t blocks = Parts(shape.tokens, kBlockTokens);
  int64_t cycles = std::min(shape.tokens, kBlockTokens) * shape.heads * shape.dim / 2;
  pool.Run(shape.batch * blocks, cycles, [&](int64_t task) {
    auto [batch, tokens, heads, dim, entries] = shape;
    int64_t row = task / blocks, first = task % blocks * kBlockTokens;
    int64_t offset = offsets ? offsets[row] : 0;
    int64_t end = std::min({tokens, first + kBlockTokens, entries - offset});
    first = std::max(first, -offset);
    thread_local Scratch scratch;
    int64_t items = EntryItems<Format>(dim);
    float* room = kIsInt8<Format> ? scratch.Get<float>(items) : nullptr;
    for (int64_t token = first; token < end; ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        const float* entry = from + ((row * tokens + token) * heads + head) * dim;
        auto* to = cache + ((row * heads + head) * entries + offset + token) * items;
        Prefetch(entry + heads * dim, dim);
        Prefetch(to + (token + 1 < end ? 1 : heads * entries + first - token) * items, items);
        WriteEntry<Format>(entry, dim, room, to);
      }
    }
  });
}
