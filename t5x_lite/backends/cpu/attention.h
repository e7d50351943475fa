// softmax(scale * queries . keys + bias) . values, and writing the entries that it reads.
//
// A query's result depends only on the entries that it sees and on their order: a hidden one adds
// an exact zero to each sum, wherever it lies.
#pragma once

#include "thread_pool.h"
#include "tiles.h"

// A bias below this hides its entry.
constexpr float kHidden = -1e9f;

// Queries and new entries are [batch, tokens, heads, dim]. The cache is [batch, heads, entries, dim].
struct HeadsShape {
  int64_t batch, tokens, heads, dim, entries;
};

// Each row starts at its offset, or with none at 0. What does not fit is dropped.
template <typename Format>
void WriteEntries(HeadsShape shape, const float* from, const int32_t* offsets,
                  typename Format::Item* cache) {
  pool.Run(shape.batch * shape.heads, shape.tokens * shape.dim / 2, [&](int64_t task) {
    auto [batch, tokens, heads, dim, entries] = shape;
    int64_t row = task / heads, head = task % heads, offset = offsets ? offsets[row] : 0;
    for (int64_t token = std::max<int64_t>(0, -offset); token < std::min(tokens, entries - offset);
         ++token) {
      const float* entry = from + ((row * tokens + token) * heads + head) * dim;
      auto* to = cache + (task * entries + offset + token) * dim;
      for (int64_t at = 0; at < dim; at += kLanes) {
        Format::Write(to + at, dim - at, LoadSome(entry + at, dim - at));
      }
    }
  });
}

// Turns logits into weights in place, and returns one over their sum: zero if all are hidden.
// The sum is taken in whole numbers, which come to the same in whichever lanes they lie.
inline float Softmax(float* logits, const float* bias, int64_t count) {
  Reals largest = Splat(kHidden);
  for (int64_t at = 0; at < count; at += kLanes) {
    Reals added = Load(bias + at);
    Reals biased = added > kHidden ? Load(logits + at) + added : Splat(-kInfinity);
    Store(logits + at, biased);
    largest = Max(largest, biased);
  }
  float shift = Largest(largest);
  Words high = {}, low = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    Reals weights = Exp(Load(logits + at) - shift);
    Store(logits + at, weights);
    Words whole = __builtin_convertvector(Fma(weights, Splat(0x1p30f), Splat(0.5f)), Words);
    high += whole >> 15;
    low += whole & 0x7fff;
  }
  int64_t total = Total(high) * 0x8000 + Total(low);
  return total ? 0x1p30f / total : 0;
}

// Some queries of one head. A query that sees nothing gives zeros.
template <typename Format>
struct Head {
  using Item = typename Format::Item;

  Rows<const float> queries, bias;
  Rows<const Item> keys, values;
  Rows<float> out;
  int64_t rows, entries, dim;
  float scale;

  void Run() const {
    thread_local Scratch list, room;
    int32_t* visible = list.Get<int32_t>(entries);
    int64_t count = ListVisible(visible), width = RoundUp(count, kPanelWidth);
    int64_t depth = RoundUp(dim, kLanes * Format::kPerWord), steps = depth / Format::kPerWord;
    int64_t features = RoundUp(dim, kPanelWidth), stride = width + kLanes;
    Word* key_panels = room.Get<Word>(width * (steps + features) + depth +
                                      kTileRows * (2 * stride + depth + kPanelWidth));
    float* value_panels = reinterpret_cast<float*>(key_panels + width * steps);
    Rows<float> biases{value_panels + width * features, stride}, logits = biases.From(kTileRows);
    Rows<float> mixed{logits[kTileRows], kPanelWidth};
    float* query = mixed[kTileRows];
    Rows<Word> encoded{reinterpret_cast<Word*>(query + depth), depth};
    PackKeys(visible, count, steps, key_panels);
    PackValues(visible, count, value_panels);
    // This thread's next task is likely the next head, which sees the same entries.
    int64_t entry_bytes = dim * sizeof(Item), passes = Parts(rows, kTileRows) * features / kPanelWidth;
    bool dense = count && visible[count - 1] < 2 * count;
    Prefetcher none(query, 0, 0), ahead = none;
    if (dense) ahead = Prefetcher(values[entries], 0, entry_bytes / passes);

    InTiles(rows, [&](int64_t top, int64_t height) {
      int64_t reach = 0;
      for (int64_t r = 0; r < height; ++r) {
        reach = std::max(reach, GatherBias(bias[top + r], visible, count, biases[r]));
        for (int64_t at = 0; at < depth; at += kLanes) {
          Store(query + at, LoadSome(queries[top + r] + std::min(at, dim), dim - at) * scale);
        }
        Format::EncodeInputs(query, depth, encoded[r]);
      }
      for (int64_t first = 0; first < reach; first += kPanelWidth) {
        kTileOfHeight<Format>[height](encoded, key_panels + first * steps, steps,
                                      logits.From(0, first), false, none);
      }
      float inverses[kTileRows];
      for (int64_t r = 0; r < height; ++r) inverses[r] = Softmax(logits[r], biases[r], reach);
      for (int64_t first = 0; first < dim; first += kPanelWidth) {
        kTileOfHeight<Float32>[height]({reinterpret_cast<Word*>(logits.data), stride},
                                       reinterpret_cast<Word*>(value_panels + first * count), reach,
                                       mixed, false, ahead);
        for (int64_t r = 0; r < height; ++r) {
          for (int64_t at = first; at < std::min(dim, first + kPanelWidth); at += kLanes) {
            StoreSome(out[top + r] + at, dim - at, Load(mixed[r] + at - first) * inverses[r]);
          }
        }
      }
    });
  }

 private:
  // What no query sees is never read: padding, a prefill's future, and most of what beams wrote.
  int64_t ListVisible(int32_t* visible) const {
    int64_t count = 0, distinct_rows = bias.stride ? rows : 1;
    for (int64_t first = 0; first < entries; first += kLanes) {
      unsigned seen = 0;
      for (int64_t row = distinct_rows - 1; row >= 0 && seen != (1u << kLanes) - 1; --row) {
        seen |= Over(LoadSome(bias[row] + first, entries - first, Splat(kHidden)), kHidden);
      }
      for (; seen; seen &= seen - 1) visible[count++] = first + __builtin_ctz(seen);
    }
    return count;
  }

  // Returns how many of the listed entries come before those that this query does not need.
  static int64_t GatherBias(const float* from, const int32_t* visible, int64_t count, float* to) {
    if (count && visible[count - 1] == count - 1) std::copy_n(from, count, to);
    else for (int64_t e = 0; e < count; ++e) to[e] = from[visible[e]];
    Store(to + count, Splat(kHidden));
    for (int64_t at = RoundUp(count, kLanes) - kLanes; at >= 0; at -= kLanes) {
      if (unsigned seen = Over(Load(to + at), kHidden)) return at + 32 - __builtin_clz(seen);
    }
    return 0;
  }

  INLINE void Fetch(const Item* entry) const {
    for (size_t at = 0; at < dim * sizeof(Item); at += kCacheLine) Prefetch(uintptr_t(entry) + at);
  }

  void PackKeys(const int32_t* visible, int64_t count, int64_t steps, Word* panels) const {
    for (int64_t first = 0; first < count; first += kLanes) {
      const Item* columns[kLanes];
      for (int c = 0; c < kLanes; ++c) {
        int64_t entry = visible[std::min(first + c, count - 1)];
        columns[c] = keys[entry];
        Fetch(values[entry]);
      }
      int64_t column = first % kPanelWidth;
      FillColumns(columns, dim, panels + (first - column) * steps + column);
    }
  }

  void PackValues(const int32_t* visible, int64_t count, float* panels) const {
    for (int64_t first = 0, size = dim; first < size; first += kPanelWidth) {
      for (int64_t e = 0; e < count; ++e, panels += kPanelWidth) {
        const Item* entry = values[visible[e]];
        if (first == 0) Fetch(keys[entries + visible[e]]);
        UNROLLED for (int at = 0; at < kPanelWidth; at += kLanes) {
          Store(panels + at, Format::Read(entry + std::min(first + at, size), size - first - at));
        }
      }
    }
  }
};

// The bias is [batch, heads, tokens, entries], where any of the first three sizes may be 1.
template <typename Format>
void Attend(HeadsShape shape, const float* queries, const typename Format::Item* keys,
            const typename Format::Item* values, const float* bias, const int64_t* bias_shape,
            float scale, float* out) {
  constexpr int64_t kBlockQueries = 192;
  int64_t blocks = Parts(shape.tokens, kBlockQueries);
  int64_t cycles = (std::min(shape.tokens, kBlockQueries) + 4) * (shape.entries + 32) * shape.dim / 8;
  pool.Run(shape.batch * shape.heads * blocks, cycles, [&](int64_t task) {
    auto [batch, tokens, heads, dim, entries] = shape;
    int64_t row = task / blocks / heads, head = task / blocks % heads, block = task % blocks;
    int64_t token = tokens * block / blocks, count = tokens * (block + 1) / blocks - token;
    int64_t cached = (row * heads + head) * entries * dim;
    int64_t query = ((row * tokens + token) * heads + head) * dim;
    int64_t bias_head = row % bias_shape[0] * bias_shape[1] + head % bias_shape[1];
    int64_t bias_row = bias_head * bias_shape[2] + token % bias_shape[2];
    Head<Format>{{queries + query, heads * dim},
                 {bias + bias_row * entries, bias_shape[2] > 1 ? entries : 0},
                 {keys + cached, dim},
                 {values + cached, dim},
                 {out + query, heads * dim},
                 count, entries, dim, scale}
        .Run();
  });
}
