// The inner loops of products and attention: as many sums as 16 registers hold.
#pragma once

#include <type_traits>

#include "vectors.h"

// A panel holds up to this many rows, transposed: the first 32 bits of each, then the next.
constexpr int kPanelRows = 16;
// Its length is a multiple of this.
constexpr int kPanelSteps = 4;

// Keeps the compiler from loading a value again at each use, and from reordering sums.
template <typename Vector>
inline Vector InRegister(Vector v) {
  asm volatile("" : "+x"(v));
  return v;
}

inline Reals Times(Reals inputs, Reals weights) { return inputs * weights; }

// Signed bytes of input by unsigned ones of weights, with neighbours added. See `Quantise`.
inline Halves PairProducts(Words inputs, Words weights) {
  return Halves(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
}

inline Words Widened(Halves v) { return Words(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1))); }
inline Words Times(Words inputs, Words weights) { return Widened(PairProducts(inputs, weights)); }

// Weights as `Times` takes them: bfloat16 is widened, and int8 has 128 added.
template <typename Weight>
inline auto LoadWeights(const Weight* from) {
  if constexpr (std::is_same_v<Weight, int8_t>) {
    return Load(from) ^ Words(_mm256_set1_epi8(-128));
  } else {
    return Load(from);
  }
}

// Asks for coming weights a little at a time, so that memory and arithmetic overlap.
template <auto kCache>
struct Prefetcher {
  const char* next;
  int64_t stride;

  void Advance() {
    _mm_prefetch(next, kCache);
    next += stride;
  }
};

struct NoPrefetcher {
  void Advance() {}
};

// For a few rows: the dot product of each with four rows of weights, in the low four lanes.
template <int kRows, typename Input, typename Weight, typename Ahead, typename Finish>
inline void DotTile(const Input* x, int64_t x_stride, const Weight* const (&w)[4], int64_t depth,
                    Ahead& coming, Finish finish) {
  using Vector = decltype(Load(x));
  Vector sums[kRows][4] = {};
  Ahead ahead = coming;
  for (int64_t k = 0; k < depth; k += sizeof(Vector) / sizeof(Input)) {
    ahead.Advance();
    ahead.Advance();
    Vector inputs[kRows];
    UNROLLED for (int r = 0; r < kRows; ++r) inputs[r] = Load(x + r * x_stride + k);
    UNROLLED for (int c = 0; c < 4; ++c) {
      Vector weights = InRegister(LoadWeights(w[c] + k));
      UNROLLED for (int r = 0; r < kRows; ++r) sums[r][c] += Times(inputs[r], weights);
    }
  }
  coming = ahead;
  UNROLLED for (int r = 0; r < kRows; ++r) finish(r, Totals(sums[r]));
}

// Calls tile(row, height) for two rows at a time, with the height as a constant.
template <typename Tile>
inline void InPairs(int64_t rows, Tile tile) {
  for (int64_t row = 0; row + 1 < rows; row += 2) tile(row, std::integral_constant<int, 2>());
  if (rows % 2) tile(rows - 1, std::integral_constant<int, 1>());
}

// For many rows: a panel times kColumns columns, where `weights(column, k)` fills a vector with one
// weight. `out` is a panel too. Inlined, GCC would keep some of the sums in memory.
template <int kColumns, int kVectors, typename Weights, typename Ahead>
__attribute__((noinline)) void PanelTile(const Reals* panel, int64_t steps, Weights weights,
                                         Ahead& coming, Reals* out) {
  Reals sums[kColumns][kVectors] = {};
  Ahead ahead = coming;
  for (int64_t first = 0; first < steps; first += kPanelSteps) {
    ahead.Advance();
    if (kVectors == 1) ahead.Advance();
    UNROLLED for (int step = 0; step < kPanelSteps; ++step) {
      int64_t k = first + step;
      Reals inputs[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) inputs[v] = InRegister(panel[2 * k + v]);
      UNROLLED for (int c = 0; c < kColumns; ++c) {
        Reals weight = weights(c, k);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[c][v] = InRegister(sums[c][v] + inputs[v] * weight);
        }
      }
    }
  }
  coming = ahead;
  UNROLLED for (int c = 0; c < kColumns; ++c) {
    UNROLLED for (int v = 0; v < kVectors; ++v) out[2 * c + v] = sums[c][v];
  }
}

// In int8, widening costs as much as multiplying, so a run of this many steps is summed in 16 bits.
// The sum may wrap around on the way, but `Quantise` sees to it that the total fits.
constexpr int kRunSteps = 8;

// Appends to an int8 panel what each run starts from: it cancels the 128 added to every weight.
inline void AddStarts(Words* panel, int64_t steps) {
  for (int64_t run = 0; run < steps / kRunSteps; ++run) {
    for (int v = 0; v < 2; ++v) {
      Halves start = {};
      for (int64_t k = run * kRunSteps; k < (run + 1) * kRunSteps; ++k) {
        start -= PairProducts(panel[2 * k + v], Words(_mm256_set1_epi8(-128)));
      }
      panel[2 * (steps + run) + v] = Words(start);
    }
  }
}

template <int kColumns, int kVectors, typename Weights, typename Ahead>
__attribute__((noinline)) void PanelTile(const Words* panel, int64_t steps, Weights weights,
                                         Ahead& coming, Words* out) {
  UNROLLED for (int at = 0; at < 2 * kColumns; ++at) out[at] = Words{};
  Ahead ahead = coming;
  const Words* starts = panel + 2 * steps;
  for (int64_t first = 0; first < steps; first += kRunSteps, starts += 2) {
    UNROLLED for (int times = 0; times < (kVectors == 1 ? 4 : 2); ++times) ahead.Advance();
    Halves sums[kColumns][kVectors];
    UNROLLED for (int step = 0; step < kRunSteps; ++step) {
      int64_t k = first + step;
      Words inputs[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) inputs[v] = InRegister(panel[2 * k + v]);
      UNROLLED for (int c = 0; c < kColumns; ++c) {
        Words weight = weights(c, k);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          Halves before = step ? sums[c][v] : Halves(starts[v]);
          sums[c][v] = InRegister(before + PairProducts(inputs[v], weight));
        }
      }
    }
    UNROLLED for (int c = 0; c < kColumns; ++c) {
      UNROLLED for (int v = 0; v < kVectors; ++v) out[2 * c + v] += Widened(sums[c][v]);
    }
  }
  coming = ahead;
}

// A panel times 16 columns. `from(first)` gives the `weights` of the columns from `first` on.
template <typename Vector, typename From, typename Ahead>
inline void PanelTimes16(const Vector* panel, int64_t rows, int64_t steps, From from, Ahead& ahead,
                         Vector* out) {
  if (rows <= 8) {
    for (int c : {0, 8}) PanelTile<8, 1>(panel, steps, from(c), ahead, out + 2 * c);
  } else {
    PanelTile<6, 2>(panel, steps, from(0), ahead, out);
    for (int c : {6, 11}) PanelTile<5, 2>(panel, steps, from(c), ahead, out + 2 * c);
  }
}

// `row(r)` is where row r starts. The last row is repeated to fill its vector.
template <typename Row>
inline void Pack(Row row, int64_t rows, int64_t steps, Reals* panel) {
  for (int64_t first = 0; first < rows; first += 8) {
    const float* starts[8];
    for (int r = 0; r < 8; ++r) starts[r] = row(std::min(first + r, rows - 1));
    for (int64_t k = 0; k < steps; k += 8) {
      Reals block[8];
      UNROLLED for (int r = 0; r < 8; ++r) block[r] = Load(starts[r] + k);
      Transpose(block);
      UNROLLED for (int at = 0; at < 8; ++at) panel[2 * (k + at) + first / 8] = block[at];
    }
  }
}

// Undoes `Pack` for 16 columns: calls write(row, column, eight values).
template <typename Vector, typename Write>
inline void Unpack16(const Vector* panel, int64_t rows, Write write) {
  for (int64_t first = 0; first < rows; first += 8) {
    for (int column : {0, 8}) {
      Reals block[8];
      UNROLLED for (int at = 0; at < 8; ++at) block[at] = Reals(panel[2 * (column + at) + first / 8]);
      Transpose(block);
      UNROLLED for (int r = 0; r < 8; ++r) {
        if (first + r < rows) write(first + r, column, Vector(block[r]));
      }
    }
  }
}
