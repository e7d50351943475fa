// softmax(scale * queries . keys + bias) . values, and writing the entries that it reads.
//
// A query's result depends only on the entries that it sees and on their order: a hidden one adds
// an exact zero to each sum, wherever it lies.
#pragma once

#include "thread_pool.h"
#include "tiles.h"

// A bias below this hides its entry.
constexpr float kHidden = -1e9f;

// Queries and new entries are [batch, tokens, heads, dim].
// The cache is [batch, heads, entries, dim].
struct HeadsShape {
  int64_t batch, tokens, heads, dim, entries;
};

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
    for (int64_t token = first; token < end; ++token) {
      for (int64_t head = 0; head < heads; ++head) {
        const float* entry = from + ((row * tokens + token) * heads + head) * dim;
        auto* to = cache + ((row * heads + head) * entries + offset + token) * dim;
        Prefetch(entry + heads * dim, dim);
        Prefetch(token + 1 < end ? to + dim : to + (heads * entries + first - token) * dim, dim);
        for (int64_t at = 0; at < dim; at += kLanes) {
          Format::Write(to + at, dim - at, LoadSome(entry + at, dim - at));
        }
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
  Words high = {};
  Unsigned wrapped = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    Reals weights = Exp(Load(logits + at) - shift);
    Store(logits + at, weights);
    Words whole = __builtin_convertvector(Fma(weights, Splat(0x1p30f), Splat(0.5f)), Words);
    high += whole >> 15;
    wrapped += Unsigned(whole);
  }
  int64_t total = Total(high) * 0x8000 + Total(Words(wrapped - (Unsigned(high) << 15)));
  return total ? 0x1p30f / total : 0;
}

// One panel's features of the listed entries of `values`, weighted and summed for each row. It also
// asks for the line at `coming` in as many entries of a table like it.
template <typename Format, int kRows>
NOINLINE void Mix(Rows<Word> weights, Rows<const typename Format::Item> values,
                  const int32_t* listed, int64_t count, float* out, uintptr_t coming) {
  TileSums<Float32, kRows> sums;
  EachSum<kRows>([&](int r, int v) INLINED { sums[r][v] = Reals{}; });
  for (int64_t e = 0; e < count; ++e) {
    int64_t start = listed[e] * values.stride;
    Prefetch(coming + start * sizeof *values.data);
    AddTerms<Float32>(sums, weights, e, [&](int v) INLINED {
      return Words(Format::Read(values.data + start + v * kLanes, kLanes));
    });
  }
  EachSum<kRows>([&](int r, int v)
                     INLINED { Store(out + r * kPanelWidth + v * kLanes, sums[r][v]); });
}

template <typename Format>
constexpr decltype(&Mix<Format, 1>) kMixOfHeight[kTileRows + 1] = {
    nullptr,        Mix<Format, 1>, Mix<Format, 2>, Mix<Format, 3>,
    Mix<Format, 4>, Mix<Format, 5>, Mix<Format, 6>};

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
    int64_t stride = width + kLanes;
    Word* key_panels = room.Get<Word>(width * steps + depth + kTileRows * (2 * stride + depth));
    Rows<float> gathered{reinterpret_cast<float*>(key_panels + width * steps), stride};
    Rows<float> logits = gathered.From(kTileRows);
    float* query = logits[kTileRows];
    Rows<Word> encoded{reinterpret_cast<Word*>(query + depth), depth};
    Rows<const Item> table = dim % kPanelWidth ? PaddedValues(visible, count) : values;
    int64_t packed = 0;
    InTiles(rows, [&](int64_t top, int64_t height) {
      const float* biases[kTileRows];
      int64_t reach = 0;
      for (int64_t r = 0; r < height; ++r) {
        biases[r] = ListedBias(bias[top + r], visible, count, gathered[r]);
        reach = std::max(reach, Reach(biases[r], count));
        for (int64_t at = 0; at < depth; at += kLanes) {
          Store(query + at, LoadSome(queries[top + r] + std::min(at, dim), dim - at) * scale);
        }
        Format::EncodeInputs(query, depth, encoded[r]);
        Prefetch(out[top + r], dim);
        if (top + height + r < rows) Prefetch(queries[top + height + r], dim);
      }
      for (int64_t first = 0; first < reach; first += kPanelWidth) {
        // A panel that only one tile reads need not leave the first-level cache.
        Panel panel{key_panels + (rows > kTileRows ? first * steps : 0),
                    steps / kPlanes * kPanelWidth};
        Cursor ahead{uintptr_t(query), uintptr_t(query), 0};
        if (first == packed) {  // The first time that keys are read, their values are asked for.
          int64_t size = std::min<int64_t>(kPanelWidth, count - first);
          const int32_t* listed = visible + first;
          PackKeys(listed, size, panel);
          packed += kPanelWidth;
          bool dense = listed[size - 1] - listed[0] < size;
          uintptr_t start = uintptr_t(values[listed[0]]);
          if (dense) ahead = {start, start + kStepBytes, 2 * kStepBytes};
          else for (int64_t e = 0; e < size; ++e) Prefetch(values[listed[e]], dim);
        }
        kTileOfHeight<Format>[height](encoded, panel, steps, logits.From(0, first), false, ahead);
      }
      float inverses[kTileRows];
      for (int64_t r = 0; r < height; ++r) inverses[r] = Softmax(logits[r], biases[r], reach);
      for (int64_t first = 0; first < dim; first += kPanelWidth) {
        alignas(kCacheLine) float mixed[kTileRows][kPanelWidth];
        // This thread's next task is likely the next head, which sees the same entries.
        const Item* coming = top + height == rows ? keys[entries] : values.data;
        kMixOfHeight<Format>[height]({reinterpret_cast<Word*>(logits.data), stride},
                                     table.From(0, first), visible, reach, mixed[0],
                                     uintptr_t(coming) + first * sizeof(Item));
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
    constexpr unsigned kAll = (1u << kLanes) - 1;
    thread_local Scratch scratch;
    int64_t groups = Parts(entries, kLanes), settled = 0, count = 0;
    unsigned* seen = scratch.Get<unsigned>(groups);
    std::fill_n(seen, groups, 0);
    for (int64_t row = bias.stride ? rows - 1 : 0; row >= 0 && settled < groups; row -= 4) {
      const float* from[4];  // Memory answers faster when several rows are read side by side.
      UNROLLED for (int r = 0; r < 4; ++r) from[r] = bias[std::max<int64_t>(row - r, 0)];
      for (int64_t group = settled, size = entries; group < groups; ++group) {
        int64_t first = group * kLanes;
        Reals most = Splat(kHidden);
        UNROLLED for (int r = 0; r < 4; ++r)
          most = Max(LoadSome(from[r] + first, size - first, most), most);
        seen[group] |= Over(most, kHidden);
      }
      while (settled < groups && seen[settled] == kAll) ++settled;
    }
    for (int64_t group = 0; group < groups; ++group) {
      for (unsigned left = seen[group]; left; left &= left - 1) {
        visible[count++] = group * kLanes + __builtin_ctz(left);
      }
    }
    return count;
  }

  // The listed entries' bias, in whole vectors. It is gathered into `room` if need be.
  const float* ListedBias(const float* from, const int32_t* visible, int64_t count,
                          float* room) const {
    if (count && visible[count - 1] == count - 1 && RoundUp(count, kLanes) <= entries) return from;
    for (int64_t e = 0; e < count; ++e) room[e] = from[visible[e]];
    Store(room + count, Splat(kHidden));
    return room;
  }

  // How many of the listed entries come before those that this query does not need.
  static int64_t Reach(const float* bias, int64_t count) {
    for (int64_t at = RoundUp(count, kLanes) - kLanes; at >= 0; at -= kLanes) {
      if (unsigned seen = Over(Load(bias + at), kHidden)) return at + 32 - __builtin_clz(seen);
    }
    return 0;
  }

  void PackKeys(const int32_t* listed, int64_t count, Panel panel) const {
    for (int64_t first = 0; first < count; first += kLanes) {
      const Item* columns[kLanes];
      UNROLLED for (int c = 0; c < kLanes; ++c)
        columns[c] = keys[listed[std::min(first + c, count - 1)]];
      FillColumns(columns, dim, panel.From(0, first));
    }
  }

  // `Mix` reads whole panels, which must not run past the cache's end.
  Rows<const Item> PaddedValues(const int32_t* visible, int64_t count) const {
    thread_local Scratch scratch;
    int64_t stride = RoundUp(dim, kPanelWidth);
    Item* padded = scratch.Get<Item>(entries * stride);
    for (int64_t e = 0; e < count; ++e)
      std::copy_n(values[visible[e]], dim, padded + visible[e] * stride);
    return {padded, stride};
  }
};

// The bias is [batch, heads, tokens, entries], where any of the first three sizes may be 1.
template <typename Format>
void Attend(HeadsShape shape, const float* queries, const typename Format::Item* keys,
            const typename Format::Item* values, const float* bias, const int64_t* bias_shape,
            float scale, float* out) {
  constexpr int64_t kBlockQueries = 192;
  int64_t blocks = Parts(shape.tokens, kBlockQueries);
  int64_t cycles =
      (std::min(shape.tokens, kBlockQueries) + 4) * (shape.entries + 32) * shape.dim / 8;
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
