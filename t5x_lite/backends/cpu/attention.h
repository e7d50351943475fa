// softmax(scale * queries . keys + bias) . values
//
// A query's result depends only on the entries that it sees and on their order: a hidden one adds
// an exact zero to each sum, wherever it lies.
#pragma once

#include "entries.h"
#include "visible.h"

// Whether the weights of the values are rounded to bfloat16, and multiplied two entries at a time.
template <typename Format>
constexpr bool kMixesPairs = kMultipliesBfloat16 && Format::kPerWord == 2;

// Turns each row's `count` logits into weights in place. Its factor is one over their sum, or zero
// if all are hidden. `bias` can be read as far as `size`, and hides what lies from `count` to
// there.
//
// A sum is taken in whole numbers, which come to the same in whichever lanes they lie. They do not
// overflow below 2^18 visible entries. Each stage takes all rows, so that their latencies overlap.
template <typename Format>
NOINLINE void Softmax(Rows<float> logits, Rows<const float> bias, int64_t rows, int64_t size,
                      int64_t count, float* factors) {
  float shifts[kTileRows];
  for (int64_t r = 0; r < rows; ++r) {
    Reals largest = Splat(kHidden);
    for (int64_t at = 0; at < count; at += kLanes) {
      Reals biased = Load(logits[r] + at) + LoadSome(bias[r] + at, size - at, Splat(-kInfinity));
      Store(logits[r] + at, biased);
      largest = Max(largest, biased);
    }
    shifts[r] = Largest(largest);
  }
  Unsigned highs[kTileRows], lows[kTileRows];
  for (int64_t r = 0; r < rows; ++r) {
    Unsigned high = {}, wrapped = {};
    const Reals shift = Splat(shifts[r]);
    for (uint64_t at = 0; at < uint64_t(count); at += kLanes) {
      Reals weights = Exp2<Format::kPerWord == 2>((Load(logits[r] + at) - shift) * kLog2E, 0x1p28f);
      Unsigned whole = Unsigned(__builtin_convertvector(weights + 0.5f, Words));
      high += whole >> 14, wrapped += whole;
      if constexpr (kMixesPairs<Format>) {  // `DotHalves` takes the high half of a word first.
        auto pairs = VectorOf<uint32_t, kLanes / 2>::Type(ToBfloat16(weights));
        Store(logits[r] + at / 2, pairs << 16 | pairs >> 16);
      } else {
        Store(logits[r] + at, weights);
      }
    }
    highs[r] = high, lows[r] = wrapped - (high << 14);
  }
  for (int64_t r = 0; r < rows; ++r) {
    int64_t total = int64_t{Total(highs[r])} * 0x4000 + Total(lows[r]);
    factors[r] = total ? 1.f / total : 0;
  }
}

// Sums one panel's features of the listed entries of `values`, with each row's weights. It also
// prefetches part of the same entries of the table `coming`.
template <typename Format, int kRows>
NOINLINE void Mix(Rows<Word> weights, Rows<const typename Format::Item> values,
                  const int32_t* listed, int64_t count, const float* factors, Rows<float> out,
                  Rows<const char> coming) {
  using Item = typename Format::Item;
  TileSums<Float32, kRows> sums;
  EachSum<kRows>([&](int r, int v) INLINED { sums[r][v] = Reals{}; });
  auto entry = [&](int64_t e) INLINED {
    Prefetch(reinterpret_cast<const Item*>(coming[listed[e]]), kPanelWidth);
    return values[listed[e]];
  };
  if constexpr (kMixesPairs<Format>) {
    for (int64_t pair = 0; 2 * pair < count; ++pair) {
      const Item *first = entry(2 * pair), *second = entry(2 * pair + 1);
      AddTerms<Format>(sums, weights, pair, [&](int v) INLINED {
        int at = v / 2 * 2 * kLanes;
        return PairHalves(Load<Words>(first + at), Load<Words>(second + at), v % 2);
      });
    }
  } else {
    for (int64_t e = 0; e < count; ++e) {
      const Item* items = entry(e);
      AddTerms<Float32>(sums, weights, e, [&](int v) INLINED {
        return Words(Format::Read(items + v * kLanes, kLanes));
      });
    }
  }
  EachIn<kRows>(out, [&](float* at, int r, int v) INLINED {
    Reals sum = sums[r][v];
    if constexpr (kMixesPairs<Format>) sum = InOrder(sums[r][v & ~1], sums[r][v | 1], v % 2);
    Store(at, sum * factors[r]);
  });
}

template <typename Format>
constexpr decltype(&Mix<Format, 1>) kMixOfHeight[kTileRows + 1] = {
    nullptr,        Mix<Format, 1>, Mix<Format, 2>, Mix<Format, 3>,
    Mix<Format, 4>, Mix<Format, 5>, Mix<Format, 6>};

// One head's arrays, for a block of queries.
template <typename KeyFormat, typename Format>
struct Head {
  Rows<const float> queries, bias;
  Rows<const typename KeyFormat::Item> keys;
  Rows<const typename Format::Item> values;
  Rows<float> out;
};

// Computes one block of queries, a head at a time. A query that sees nothing gives zeros.
//
// A decoding step is bound by memory. So the values are prefetched while the keys are read, and the
// next head's keys while the values are read.
template <typename KeyFormat, typename Format>
class Attention {
 public:
  using Arrays = Head<KeyFormat, Format>;

  Attention(const VisibleEntries& visible, int64_t dim, float scale)
      : visible_(visible), dim_(dim), scale_(scale) {
    thread_local Scratch room;
    int64_t width = RoundUp(visible.count, kPanelWidth), stride = width + kLanes;
    depth_ = RoundUp(dim, kIsInt8<KeyFormat> ? kDepthMultiple : kLanes * KeyFormat::kPerWord);
    steps_ = depth_ / KeyFormat::kPerWord;
    key_panels_ = room.Get<Word>(width * (steps_ + 1) + depth_ + kTileRows * (2 * stride + depth_));
    key_scales_ = reinterpret_cast<float*>(key_panels_ + width * steps_);
    gathered_ = {key_scales_ + width, stride};
    logits_ = gathered_.From(kTileRows);
    query_ = logits_[kTileRows];
    encoded_ = {reinterpret_cast<Word*>(query_ + depth_), depth_};
  }

  void Run(const Arrays& head) {
    Rows<const Item> values = dim_ % kPanelWidth ? PaddedValues(head.values) : head.values;
    packed_ = 0;
    InTiles(visible_.queries, [&](int64_t top, int64_t height) {
      int64_t reach = *std::max_element(visible_.reach + top, visible_.reach + top + height);
      float factors[kTileRows] = {};
      if (reach) Weigh(head, top, height, reach, factors);
      Rows<const char> coming = top + height == visible_.queries
                                    ? AsBytes(head.keys.From(visible_.entries))
                                    : AsBytes(values);
      for (int64_t first = 0; first < dim_; first += kPanelWidth) {
        alignas(kCacheLine) float narrow[kTileRows][kPanelWidth];
        bool fits = first + kPanelWidth <= dim_;
        Rows<float> out = fits ? head.out.From(top, first) : Rows<float>{narrow[0], kPanelWidth};
        kMixOfHeight<Format>[height]({reinterpret_cast<Word*>(logits_.data), logits_.stride},
                                     values.From(0, first), visible_.listed, reach, factors, out,
                                     coming.From(0, first* sizeof(Item)));
        for (int64_t r = 0; r < height && !fits; ++r) {
          std::copy_n(narrow[r], dim_ - first, head.out[top + r] + first);
        }
      }
    });
  }

 private:
  using Item = typename Format::Item;
  using KeyItem = typename KeyFormat::Item;

  template <typename T>
  static Rows<const char> AsBytes(Rows<const T> rows) {
    return {reinterpret_cast<const char*>(rows.data), rows.stride * int64_t{sizeof(T)}};
  }

  // Leaves one tile's weights in `logits_`, and what normalises them in `factors`.
  void Weigh(const Arrays& head, int64_t top, int64_t height, int64_t reach, float* factors) {
    const bool dense = visible_.IsDense();
    const Rows<const float> bias = head.bias.From(top);
    EncodeQueries(head, top, height);
    if (!dense) visible_.Gather(bias, height, reach, gathered_);
    for (int64_t first = 0; first < reach; first += kPanelWidth) {
      // A panel that only one tile reads need not leave the first-level cache.
      Panel panel{key_panels_ + (visible_.queries > kTileRows ? first * steps_ : 0),
                  steps_ / kPlanes * kPanelWidth};
      Cursor ahead{uintptr_t(query_), uintptr_t(query_), 0};
      if (first == packed_) {
        bool is_run = dense && !kIsInt8<KeyFormat>;  // An int8 product has too few steps for it.
        PackKeys(head, panel, is_run);
        uintptr_t values = uintptr_t(head.values[first]);
        uintptr_t step = std::min<int64_t>(visible_.count - first, kPanelWidth) * sizeof(Word);
        if (is_run) ahead = {values, values + step, 2 * step};
      }
      for (int64_t r = 0; r < height && dense && bias.stride; ++r) {
        Prefetch(bias[r] + first, kPanelWidth);
      }
      Score(panel, first, height, ahead);
    }
    if (dense) Softmax<Format>(logits_, bias, height, visible_.entries, reach, factors);
    else
      Softmax<Format>(logits_, {gathered_.data, gathered_.stride}, height, reach + kLanes, reach,
                      factors);
  }

  // Multiplies the encoded queries by one panel of keys.
  INLINE void Score(Panel panel, int64_t first, int64_t height, Cursor& ahead) {
    const Rows<float> logits = logits_.From(0, first);
    if (!kIsInt8<KeyFormat>)
      return kTileOfHeight<KeyFormat>[height](encoded_, panel, steps_, logits, false, ahead);
    alignas(kCacheLine) float sums[kTileRows][kPanelWidth];
    kTileOfHeight<KeyFormat>[height](encoded_, panel, steps_, {sums[0], kPanelWidth}, false, ahead);
    Reals scales[kTileVectors];
    UNROLLED for (int v = 0; v < kTileVectors; ++v) scales[v] =
        Load(key_scales_ + first + v * kLanes);
    for (int64_t r = 0; r < height; ++r) {
      const Rounding rounding = roundings_[r];
      UNROLLED for (int v = 0; v < kTileVectors; ++v) {
        Store(logits[r] + v * kLanes,
              rounding.Undo(Load<Unsigned>(sums[r] + v * kLanes)) * scales[v]);
      }
    }
  }

  // It also prefetches the results' lines, and the queries of the next tile or head.
  INLINE void EncodeQueries(const Arrays& head, int64_t top, int64_t height) {
    const int64_t dim = dim_, depth = depth_;
    const float scale = scale_;
    float* scaled = query_;
    for (int64_t r = top; r < top + height; ++r) {
      const float *query = head.queries[r], *out = head.out[r];
      const float* next = r + height < visible_.queries ? head.queries[r + height] : query + dim;
      for (int64_t at = 0; at < depth; at += kLanes) {
        Store(scaled + at, LoadSome(query + std::min(at, dim), dim - at) * scale);
        Prefetch(uintptr_t(out + at)), Prefetch(uintptr_t(next + at));
      }
      roundings_[r - top] = KeyFormat::EncodeInputs(scaled, depth, encoded_[r - top]);
    }
  }

  // Transposes the next listed keys into a panel. Scattered values are prefetched here, and a dense
  // run of them by the product that follows.
  void PackKeys(const Arrays head, Panel panel, bool is_run) {
    const int32_t* listed = visible_.listed + packed_;
    float* scales = key_scales_ + packed_;
    const int64_t dim = dim_, depth = depth_,
                  count = std::min<int64_t>(kPanelWidth, visible_.count - packed_);
    for (int64_t first = 0; first < count; first += kLanes) {
      const KeyItem* columns[kLanes];
      UNROLLED for (int c = 0; c < kLanes; ++c) columns[c] = head.keys[listed[first + c]];
      FillColumns(columns, kIsInt8<KeyFormat> ? depth : dim, panel.From(0, first));
      if constexpr (kIsInt8<KeyFormat>) {
        UNROLLED for (int c = 0; c < kLanes; ++c) scales[first + c] =
            Load<float>(columns[c] + depth);
      }
      for (int64_t e = first; !is_run && e < std::min(count, first + kLanes); ++e) {
        Prefetch(head.values[listed[e]], dim);
      }
    }
    packed_ += kPanelWidth;
  }

  // `Mix` reads whole panels, which must not run past the cache's end.
  Rows<const Item> PaddedValues(Rows<const Item> values) const {
    thread_local Scratch scratch;
    int64_t stride = RoundUp(dim_, kPanelWidth);
    Item* padded = scratch.Get<Item>(visible_.entries * stride);
    for (int64_t e = 0; e < visible_.count; ++e) {
      std::copy_n(values[visible_.listed[e]], dim_, padded + visible_.listed[e] * stride);
    }
    return {padded, stride};
  }

  const VisibleEntries& visible_;
  int64_t dim_, depth_, steps_, packed_ = 0;
  float scale_;
  Word* key_panels_;
  Rows<float> gathered_, logits_;
  float *query_, *key_scales_;
  Rounding roundings_[kTileRows];
  Rows<Word> encoded_;
};

// The bias is [batch, heads, tokens, entries], where any of the first three sizes may be 1. Every
// head hides the same entries, so a task lists them once for several heads.
template <typename KeyFormat, typename Format>
void Attend(HeadsShape shape, const float* queries, const typename KeyFormat::Item* keys,
            const typename Format::Item* values, const float* bias, const int64_t* bias_shape,
            float scale, float* out) {
  int64_t blocks = Parts(shape.tokens, kBlockQueries);
  if (shape.batch * blocks == 0) return;
  int64_t groups = std::min(shape.heads, Parts(8 * pool.size(), shape.batch * blocks));
  int64_t cycles = (std::min(shape.tokens, kBlockQueries) + 4) * (shape.entries + 32) * shape.dim /
                   8 * Parts(shape.heads, std::max<int64_t>(groups, 1));
  pool.Run(shape.batch * groups * blocks, cycles, [&](int64_t task) {
    auto [batch, tokens, heads, dim, entries] = shape;
    int64_t row = task / blocks / groups, group = task / blocks % groups, block = task % blocks;
    int64_t token = tokens * block / blocks, count = tokens * (block + 1) / blocks - token;
    auto head_at = [&](int64_t head) -> Head<KeyFormat, Format> {
      int64_t cached = (row * shape.heads + head) * shape.entries;
      int64_t key_items = EntryItems<KeyFormat>(shape.dim);
      int64_t query = ((row * shape.tokens + token) * shape.heads + head) * shape.dim;
      int64_t bias_head =
          (bias_shape[0] > 1 ? row : 0) * bias_shape[1] + (bias_shape[1] > 1 ? head : 0);
      int64_t bias_row = bias_head * bias_shape[2] + (bias_shape[2] > 1 ? token : 0);
      return {{queries + query, shape.heads * shape.dim},
              {bias + bias_row * shape.entries, bias_shape[2] > 1 ? shape.entries : 0},
              {keys + cached * key_items, key_items},
              {values + cached * shape.dim, shape.dim},
              {out + query, shape.heads * shape.dim}};
    };
    int64_t first = heads * group / groups, end = heads * (group + 1) / groups;
    VisibleEntries visible(head_at(first).bias, count, entries);
    Attention<KeyFormat, Format> attention(visible, dim, scale);
    for (int64_t head = first; head < end; ++head) attention.Run(head_at(head));
  });
}
