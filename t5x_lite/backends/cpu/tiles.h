// The inner loop of products and attention: rows of inputs times a panel of columns.
//
// A panel holds the first word of each of its columns, then the second of each, and so on. Each
// sum has a lane to itself and takes its terms in order, so it cannot depend on any other row.
#pragma once

#include "formats.h"
#include "memory.h"

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr int kStepBytes = kPanelWidth * sizeof(Word);

// The steps of a panel are dealt out to two arrays, far apart: a core reads memory faster from
// two places at once.
constexpr int kPlanes = 2;

struct Panel {
  Word* operator[](int64_t step) const {
    return data + step % kPlanes * gap + step / kPlanes * kPanelWidth;
  }
  // `step` is a multiple of kPlanes.
  Panel From(int64_t step, int64_t column = 0) const { return {(*this)[step] + column, gap}; }

  Word* data;
  int64_t gap;
};

// Goes through two planes by turns, `stride` bytes further at each visit.
struct Cursor {
  INLINE uintptr_t Step() { return std::exchange(next, std::exchange(other, next + stride)); }

  uintptr_t next, other, stride;
};

template <typename T>
struct Rows {
  T* operator[](int64_t row) const { return data + row * stride; }
  Rows From(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }

  T* data;
  int64_t stride;
};

template <typename Format, int kRows>
using TileSums = typename Format::Sums[kRows][kTileVectors];

// Calls work(row, vector) for each sum of a tile, in code with no loop.
template <int kRows, typename Work>
INLINE void EachSum(Work work) {
  UNROLLED for (int at = 0; at < kRows * kTileVectors; ++at)
    work(at / kTileVectors, at % kTileVectors);
}

// Calls work(address, row, vector) for each sum's place in `out`.
template <int kRows, typename Work>
INLINE void EachIn(Rows<float> out, Work work) {
  UNROLLED for (int r = 0; r < kRows; ++r, out.data += out.stride) {
    // Without this, the compiler computes every address first and spills them.
    asm volatile("" : "+r"(out.data));
    UNROLLED for (int v = 0; v < kTileVectors; ++v) work(out.data + v * kLanes, r, v);
  }
}

// Adds one term to each sum: word `at` of its row's inputs, times its lane of read(vector).
template <typename Format, int kRows, typename Inputs, typename Read>
INLINE void AddTerms(TileSums<Format, kRows>& sums, const Inputs& x, int64_t at, Read read) {
  Words weights[kTileVectors];
  UNROLLED for (int v = 0; v < kTileVectors; ++v) weights[v] = InRegister(read(v));
  UNROLLED for (int r = 0; r < kRows; ++r) {
    Words inputs = InRegister(x[r][at] - Words{});
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      sums[r][v] = Format::Add(sums[r][v], inputs, weights[v]);
    }
  }
}

// `steps` is a multiple of 4. With `resume`, it goes on from the sums that are in `out`. At each
// step it prefetches a little of what is `coming`, so that memory and arithmetic overlap.
template <typename Format, int kRows>
NOINLINE void Tile(Rows<Word> inputs, Panel w, int64_t steps, Rows<float> out, bool resume,
                   Cursor& coming) {
  using Sums = typename Format::Sums;
  TileSums<Format, kRows> sums;
  Cursor ahead = coming;
  Cursor weights{uintptr_t(w[0]), uintptr_t(w[1]), kStepBytes};
  const Word* x[kRows];
  UNROLLED for (int r = 0; r < kRows; ++r) x[r] = inputs[r];
  auto advance = [&](int words) INLINED {  // Hidden from the compiler, whose own addresses spill.
    UNROLLED for (int r = 0; r < kRows; ++r) {
      x[r] += words;
      asm("" : "+r"(x[r]));
    }
  };
  auto step = [&](int at) INLINED {
    Prefetch(reinterpret_cast<Word*>(ahead.Step()), kPanelWidth);
    const Word* words = reinterpret_cast<Word*>(weights.Step());
    UNROLLED for (int input = 0; input < Format::kInputsPerStep; ++input) {
      AddTerms<Format>(sums, x, at + input, [&](int v) INLINED {
        return Format::Operand(Load<Words>(words + v * kLanes), input);
      });
    }
  };
  const Word* end = x[0] + Format::InputWords(steps);
  if constexpr (Format::kRunSteps == 0) {
    auto load = [&](float* at, int r, int v) INLINED { sums[r][v] = Load<Sums>(at); };
    if (resume) EachIn<kRows>(out, load);
    else EachSum<kRows>([&](int r, int v) INLINED { sums[r][v] = Sums{}; });
    for (constexpr int kWords = 4 * Format::kInputsPerStep; x[0] < end; advance(kWords)) {
      UNROLLED for (int at = 0; at < kWords; at += Format::kInputsPerStep) step(at);
    }
    EachIn<kRows>(out, [&](float* at, int r, int v) INLINED { Store(at, sums[r][v]); });
  } else {  // `out` has no gaps between its rows.
    Words* totals = reinterpret_cast<Words*>(out.data);
    if (!resume)
      EachSum<kRows>([&](int r, int v) INLINED { totals[r * kTileVectors + v] = Words{}; });
    for (; x[0] < end; advance(1 + Format::kRunSteps)) {
      EachSum<kRows>([&](int r, int v) INLINED { sums[r][v] = Sums(x[r][0] - Words{}); });
      UNROLLED for (int count = 0; count < Format::kRunSteps; ++count) step(1 + count);
      EachSum<kRows>([&](int r, int v) INLINED {
        totals[r * kTileVectors + v] += AddHalves(Words(sums[r][v]));
      });
    }
  }
  coming = ahead;
}

// Calls work(first row, number of rows) for tiles of nearly equal heights.
template <typename Work>
INLINE void InTiles(int64_t rows, Work work) {
  if (rows == 0) return;
  int64_t tiles = Parts(rows, kTileRows), least = rows / tiles, taller = rows % tiles;
  for (int64_t top = 0, height; top < rows; top += height)
    work(top, height = least + (taller-- > 0));
}

template <typename Format>
constexpr decltype(&Tile<Format, 1>) kTileOfHeight[kTileRows + 1] = {
    nullptr,         Tile<Format, 1>, Tile<Format, 2>, Tile<Format, 3>,
    Tile<Format, 4>, Tile<Format, 5>, Tile<Format, 6>};

// Makes kLanes columns of a panel from as many arrays of `size` items. Zeros fill up the steps to a
// multiple of kLanes.
template <typename Item>
NOINLINE void FillColumns(const Item* const (&columns)[kLanes], int64_t size, Panel panel) {
  constexpr int kItems = sizeof(Reals) / sizeof(Item);
  for (int64_t at = 0; at < size; at += kItems, panel = panel.From(kLanes)) {
    Reals block[kLanes];
    if (at + kItems <= size) {
      UNROLLED for (int c = 0; c < kLanes; ++c) block[c] = Load(columns[c] + at);
    } else {
      Reals ends[kLanes];
      for (int c = 0; c < kLanes; ++c) ends[c] = LoadSome(columns[c] + at, size - at);
      UNROLLED for (int c = 0; c < kLanes; ++c) block[c] = ends[c];
    }
    Transpose(block);
    UNROLLED for (int step = 0; step < kLanes; ++step) Store(panel[step], block[step]);
  }
}
