// How each precision stores and multiplies numbers.
//
// A step of a product takes one word of each column's weights, which holds kPerWord features, and
// kInputsPerStep words of each row's inputs. `Encode` functions may overwrite the row that they
// read, whose length `depth` fills whole vectors of words.
#pragma once

#include "vectors.h"

// Zeros pad the inputs of a product to a multiple of this.
constexpr int kDepthMultiple = 64;

// Turns a row's whole-number sums back into floats.
struct Rounding {
  INLINE Reals Undo(Unsigned sums) const {
    return __builtin_convertvector(Words(sums - excess), Reals) * scale;
  }

  float scale = 1;
  Word excess = 0;  // What kWeightOffset adds to each sum.
};

struct Float32 {
  using Item = float;
  using Sums = Reals;
  static constexpr int kPerWord = 1, kInputsPerStep = 1, kRunSteps = 0;

  static constexpr int64_t InputWords(int64_t steps) { return steps; }
  static INLINE Words Operand(Words weights, int) { return weights; }
  static INLINE Sums Add(Sums sums, Words x, Words w) {
    return Accumulate(Reals(x), Reals(w), sums);
  }

  static INLINE Reals Read(const Item* from, int64_t count) { return LoadSome(from, count); }
  static INLINE void Write(Item* to, int64_t count, Reals v) { StoreSome(to, count, v); }

  static Rounding EncodeInputs(float* row, int64_t depth, Word* to) {
    std::memcpy(to, row, depth * sizeof(float));
    return {};
  }
  static float EncodeWeights(float* row, int64_t depth, Word* to) {
    return EncodeInputs(row, depth, to).scale;
  }
  static void DecodeWeights(const Word* from, int64_t depth, float, float* row) {
    std::memcpy(row, from, depth * sizeof(float));
  }
};

// Where the processor cannot multiply bfloat16, the weights are widened and the inputs stay floats.
struct Bfloat16 {
  using Item = Half;
  using Sums = Reals;
  static constexpr int kPerWord = 2, kInputsPerStep = kMultipliesBfloat16 ? 1 : 2, kRunSteps = 0;

  static constexpr int64_t InputWords(int64_t steps) { return steps * kInputsPerStep; }
  static INLINE Words Operand(Words weights, int input) {
    if (kMultipliesBfloat16) return weights;
    return input ? weights & ~0xffff : Words(Unsigned(weights) << 16);
  }
  static INLINE Sums Add(Sums sums, Words x, Words w) {
    if constexpr (kMultipliesBfloat16) return InRegister(DotHalves(sums, x, w));
    else return Float32::Add(sums, x, w);
  }

  static INLINE Reals Read(const Item* from, int64_t count) {
    return FromBfloat16(LoadSome<Halves>(from, count));
  }
  static INLINE void Write(Item* to, int64_t count, Reals v) {
    StoreSome(to, count, ToBfloat16(v));
  }

  static Rounding EncodeInputs(float* row, int64_t depth, Word* to) {
    if (!kMultipliesBfloat16) return Float32::EncodeInputs(row, depth, to);
    return {EncodeWeights(row, depth, to)};
  }
  static float EncodeWeights(float* row, int64_t depth, Word* to) {
    for (int64_t at = 0; at < depth; at += kLanes) Store(to + at / 2, ToBfloat16(Load(row + at)));
    return 1;
  }
  static void DecodeWeights(const Word* from, int64_t depth, float, float* row) {
    for (int64_t at = 0; at < depth; at += kLanes) {
      Store(row + at, FromBfloat16(Load<Halves>(from + at / 2)));
    }
  }
};

// Each row has a scale, in a rotated basis: `backends/quantisation.py` says why.
//
// With no instruction for dot products of bytes, widening would cost as much as multiplying. So a
// run of kRunSteps is summed in 16 bits, from a start that cancels kWeightOffset and is stored
// before the run's inputs. The sum may wrap around on the way, but the scales see that it ends in
// range: the weights of one sum have a norm of at most 192 and its inputs of 170, rounding
// included.
struct Int8 {
  using Item = int8_t;
  using Sums = ByteSums;
  static constexpr int kPerWord = 4, kInputsPerStep = 1, kRunSteps = kSumsBytesIn16Bits ? 8 : 0;

  static constexpr int64_t InputWords(int64_t steps) { return steps + (kRunSteps ? steps / 8 : 0); }
  static INLINE Words Operand(Words weights, int) { return weights; }
  static INLINE Sums Add(Sums sums, Words x, Words w) { return InRegister(DotBytes(sums, x, w)); }

  static Rounding EncodeInputs(float* row, int64_t depth, Word* to) {
    Rotate(row, depth);
    float scale = Scale(row, depth, /*in_pairs=*/kSumsBytesIn16Bits, /*run_norm=*/168);
    Unsigned total = {};
    for (int64_t first = 0; first < depth; first += kRunFeatures, to += kRunFeatures / 4) {
      Word* start = kRunSteps ? to++ : nullptr;
      Words run = {};
      UNROLLED for (int at = 0; at < kRunFeatures; at += kLanes) {
        Words whole = Round(Load(row + first + at) * (1 / scale));
        Store(to + at / 4, LowBytes(whole));
        run = Words(Unsigned(run) + Unsigned(whole));
      }
      if (kRunSteps) *start = StartOfRun(run);
      else total += Unsigned(run);
    }
    return {scale, Word(Total(total) * kWeightOffset)};
  }

  static float EncodeWeights(float* row, int64_t depth, Word* to) {
    Rotate(row, depth);
    float scale = Scale(row, depth, /*in_pairs=*/false, /*run_norm=*/190);
    for (int64_t at = 0; at < depth; at += kLanes) {
      Store(to + at / 4, LowBytes(Round(Load(row + at) * (1 / scale)) ^ kWeightOffset));
    }
    return scale / BlockSize(depth);
  }

  static void DecodeWeights(const Word* from, int64_t depth, float scale, float* row) {
    const Item* bytes = reinterpret_cast<const Item*>(from);
    for (int64_t at = 0; at < depth; ++at) row[at] = Item(bytes[at] ^ kWeightOffset) * scale;
    Rotate(row, depth);
  }

 private:
  static constexpr int kRunFeatures = 32;

  static int64_t BlockSize(int64_t depth) { return depth % 128 ? 64 : 128; }

  // Multiplies each block by a Hadamard matrix. Doing it twice multiplies by the block's size.
  static void Rotate(float* row, int64_t depth) {
    constexpr int kVectors = 64 / kLanes;
    for (float* block = row; block < row + depth; block += 64) {
      Reals v[kVectors];
      UNROLLED for (int at = 0; at < kVectors; ++at) v[at] = Hadamard(Load(block + at * kLanes));
      Hadamard<kVectors / 2>(v);
      bool second_half = (block - row) & (BlockSize(depth) - 1);
      UNROLLED for (int at = 0; at < kVectors; ++at) {
        float* to = block + at * kLanes;
        if (second_half) {
          Reals before = Load(to - 64);
          Store(to - 64, before + v[at]);
          v[at] = before - v[at];
        }
        Store(to, v[at]);
      }
    }
  }

  // Adds up the lanes that go into one 16-bit sum: the first two of every four, or the last two.
  static INLINE Reals OverRun(Reals v) {
    v += Swap<1>(v);
    if constexpr (kLanes > 4) v += Swap<4 % kLanes>(v);
    if constexpr (kLanes > 8) v += Swap<8 % kLanes>(v);
    return v;
  }

  static INLINE Word StartOfRun(Words inputs) {
    Unsigned starts = Unsigned(Round(OverRun(__builtin_convertvector(inputs, Reals))));
    starts *= uint32_t(-kWeightOffset);
    return (starts[0] & 0xffff) | starts[2] << 16;
  }

  // `in_pairs` bounds two neighbours together, whose products with 255 must also fit in 16 bits.
  static INLINE float Scale(const float* row, int64_t depth, bool in_pairs, float run_norm) {
    Reals largest = {}, runs = {}, spoilt = {};
    for (int64_t first = 0; first < depth; first += kRunFeatures) {
      Reals squares = {};
      UNROLLED for (int at = 0; at < kRunFeatures; at += kLanes) {
        Reals size = Abs(Load(row + first + at));
        largest = Max(largest, in_pairs ? size + Swap<1>(size) : size);
        squares = Fma(size, size, squares);
      }
      if (kRunSteps) runs = Max(runs, OverRun(squares));
      spoilt += 0 * squares;  // Carries a NaN, which `Max` may drop, into the scale.
    }
    float for_runs = __builtin_sqrtf(Largest(runs)) / run_norm;
    return std::max({Largest(largest) / 127, for_runs, 1e-20f}) + Total(spoilt);
  }
};
