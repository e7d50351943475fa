// Matrices of weights: packing one, reading its rows, and multiplying by it.
#pragma once

#include "layers.h"
#include "thread_pool.h"
#include "tiles.h"

// Each part is [outputs, inputs]. A panel of each part comes first, then the next of each.
template <typename Format>
struct Matrix {
  Word* words;    // [kPlanes, panels, parts, steps / kPlanes, kPanelWidth]
  float* scales;  // [panels, parts, kPanelWidth]; only int8 has them
  int64_t parts, outputs, inputs;

  int64_t panels() const { return Parts(outputs, kPanelWidth); }
  int64_t depth() const { return RoundUp(inputs, kDepthMultiple); }
  int64_t steps() const { return depth() / Format::kPerWord; }
  int64_t FirstColumn(int64_t panel, int64_t part) const {
    return (panel * parts + part) * kPanelWidth;
  }
  int64_t plane_words() const { return FirstColumn(panels(), 0) * (steps() / kPlanes); }
  Panel PanelOf(int64_t panel, int64_t part) const {
    return {words + FirstColumn(panel, part) * (steps() / kPlanes), plane_words()};
  }

  // Each input's weights are first multiplied by its factor.
  void Pack(int64_t part, const float* from, const float* factors) const {
    pool.Run(panels(), kPanelWidth * depth(), [&](int64_t panel) {
      thread_local Scratch scratch;
      float* row = scratch.Get<float>(depth() + kLanes * steps());
      Rows<Word> encoded{reinterpret_cast<Word*>(row + depth()), steps()};
      for (int64_t first = 0; first < kPanelWidth; first += kLanes) {
        const Word* columns[kLanes];
        for (int c = 0; c < kLanes; ++c) {
          int64_t output = panel * kPanelWidth + first + c, size = output < outputs ? inputs : 0;
          for (int64_t at = 0; at < size; at += kLanes) {
            Reals weights = LoadSome(from + output * inputs + at, size - at);
            Store(row + at, weights * LoadSome(factors + at, size - at));
          }
          std::fill(row + size, row + depth(), 0);
          float scale = Format::EncodeWeights(row, depth(), encoded[c]);
          if (scales) scales[FirstColumn(panel, part) + first + c] = scale;
          columns[c] = encoded[c];
        }
        FillColumns(columns, steps(), PanelOf(panel, part).From(0, first));
      }
    });
  }

  // For a matrix of one part. An id out of range reads the nearest row.
  void Embed(const int32_t* ids, int64_t count, float* out) const {
    pool.Run(count, 16 * steps(), [&](int64_t index) {
      thread_local Scratch scratch;
      float* row = scratch.Get<float>(depth() + steps());
      Word* encoded = reinterpret_cast<Word*>(row + depth());
      int64_t id = std::clamp<int64_t>(ids[index], 0, outputs - 1), size = steps();
      Panel from = PanelOf(id / kPanelWidth, 0).From(0, id % kPanelWidth);
      for (int64_t step = 0; step < size; ++step) encoded[step] = *from[step];
      Format::DecodeWeights(encoded, depth(), scales ? scales[id] : 1, row);
      std::copy_n(row, inputs, out + index * inputs);
    });
  }
};

// Turns a tile's sums into one panel's columns of a result. Only `result` cannot be null.
struct Epilogue {
  const float *scales, *bias;
  Activation activation;
  bool gates;  // Multiplies by what is in the result already.
  const float* residual;
  float* result;
  int64_t stride, width;

  INLINE void Fetch(const int64_t* rows, int64_t count) const {
    for (int64_t r = 0; r < count; ++r) {
      UNROLLED for (int at = kStepBytes - 1; at > 0; at -= kCacheLine) {
        // With AVX-512, a tile's few stores wait in their queue, and delay nothing.
        if (kLanes < 16 || gates) Prefetch(uintptr_t(result + rows[r] * stride) + at);
        if (residual) Prefetch(uintptr_t(residual + rows[r] * stride) + at);
      }
    }
  }

  NOINLINE void Apply(float* sums, const int64_t* rows, const Rounding* roundings,
                      int64_t count) const {
    if (width == kPanelWidth) Epilogue(*this).ApplyTo(kPanelWidth, sums, rows, roundings, count);
    else ApplyTo(width, sums, rows, roundings, count);
  }

 private:
  // An activation gets a loop of its own, so that the processor overlaps its long chains.
  INLINE void ApplyTo(int64_t width, float* sums, const int64_t* rows, const Rounding* roundings,
                      int64_t count) const {
    Reals scale[kTileVectors], added[kTileVectors];
    UNROLLED for (int v = 0; v < kTileVectors; ++v) {
      scale[v] = scales ? Load(scales + v * kLanes) : Reals{};
      added[v] =
          bias && v * kLanes < width ? LoadSome(bias + v * kLanes, width - v * kLanes) : Reals{};
    }
    auto each = [&](auto work) INLINED {
      for (int64_t r = 0; r < count; ++r) {
        const Rounding rounding = roundings[r];
        const int64_t start = rows[r] * stride;
        UNROLLED for (int v = 0; v < kTileVectors; ++v) {
          if (v * kLanes < width)
            work(sums + r * kPanelWidth + v * kLanes, rounding, v, start + v * kLanes);
        }
      }
    };
    auto read = [&](float* sum, Rounding rounding, int v) INLINED {
      if (!scales) return Load(sum) + added[v];
      return Fma(rounding.Undo(Load<Unsigned>(sum)), scale[v], added[v]);
    };
    auto write = [&](Reals y, int v, int64_t at) INLINED {
      int64_t left = width - v * kLanes;
      if (gates) y *= LoadSome(result + at, left);
      if (residual) y += LoadSome(residual + at, left);
      StoreSome(result + at, left, y);
    };
    if (activation == kLinear) {
      return each([&](float* sum, Rounding rounding, int v, int64_t at)
                      INLINED { write(read(sum, rounding, v), v, at); });
    }
    each([&](float* sum, Rounding rounding, int v, int64_t)
             INLINED { Store(sum, read(sum, rounding, v)); });
    Activate(activation, sums, count * kPanelWidth);
    each([&](float* sum, Rounding, int v, int64_t at) INLINED { write(Load(sum), v, at); });
  }
};

// What `Backend.project` does. Each pointer but `x` and `results` may be null.
template <typename Format>
struct Projection {
  Matrix<Format> matrix;
  const float* x;
  int64_t rows;
  const bool* active;  // The other rows get zeros.
  Norm norm;
  const float* bias;  // [parts, outputs]
  const Activation* activations;
  const float* residual;
  float* const* results;  // One for each part; with activations, one.

  // A block of inputs stays in the cache while the weights stream past, kBlockSteps at a time.
  static constexpr int64_t kBlockRows = 192, kBlockSteps = 512, kLookAhead = 1024;

  // Some of the active rows, in order, ready to be multiplied.
  struct Block {
    Block Slice(int64_t top, int64_t end) const {
      return {inputs.From(top), listed + top, roundings + top, end - top};
    }

    Rows<Word> inputs;
    const int64_t* listed;
    const Rounding* roundings;
    int64_t count;
  };

  void Run() const {
    if (active && std::find(active, active + rows, false) != active + rows) {
      pool.Run(rows, matrix.outputs / 8 + 1, [&](int64_t row) {
        for (int64_t part = 0; !active[row] && part < (activations ? 1 : matrix.parts); ++part) {
          std::fill_n(results[part] + row * matrix.outputs, matrix.outputs, 0);
        }
      });
    }
    EachBlock([&](Block block) {
      // With too few panels to go round, the threads divide the rows as well.
      const int64_t count = block.count, panels = matrix.panels();
      int64_t slices = std::min(Parts(2 * pool.size(), panels), Parts(count, 4 * kTileRows));
      int64_t cycles = matrix.parts * matrix.steps() * (4 * count / slices + 16);
      pool.Run(panels * slices, cycles, [&](int64_t task) {
        int64_t panel = task / slices, slice = task % slices;
        Block own = block.Slice(count * slice / slices, count * (slice + 1) / slices);
        for (int64_t part = 0; part < matrix.parts; ++part) {
          float* result = results[activations ? 0 : part] + panel * kPanelWidth;
          Multiply(own, panel, part, {result, matrix.outputs});
        }
      });
    });
  }

  template <typename Work>
  void EachBlock(Work work) const {
    thread_local Scratch scratch;
    int64_t *listed = scratch.Get<int64_t>(rows), count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (!active || active[row]) listed[count++] = row;
    }
    Rounding roundings[kBlockRows];
    for (int64_t first = 0, left = Parts(count, kBlockRows); left > 0; --left) {
      int64_t height = Parts(count - first, left);
      work(Block{Encode(listed + first, height, roundings), listed + first, roundings, height});
      first += height;
    }
  }

  // Writes one panel's columns of the listed rows of `out`. Each tile is finished as soon as it is
  // summed, into lines that were fetched meanwhile.
  void Multiply(Block block, int64_t panel, int64_t part, Rows<float> out) const {
    alignas(kCacheLine) float room[kBlockRows * kPanelWidth];
    const Rows<float> sums{room, kPanelWidth};
    const int64_t column = matrix.FirstColumn(panel, part), first = panel * kPanelWidth;
    const Panel w = matrix.PanelOf(panel, part);
    const bool adds = residual && (!activations || part + 1 == matrix.parts);
    const Epilogue epilogue{.scales = matrix.scales ? matrix.scales + column : nullptr,
                            .bias = bias ? bias + part * matrix.outputs + first : nullptr,
                            .activation = activations ? activations[part] : kLinear,
                            .gates = activations && part > 0,
                            .residual = adds ? residual + first : nullptr,
                            .result = out.data,
                            .stride = out.stride,
                            .width = std::min<int64_t>(kPanelWidth, matrix.outputs - first)};
    if (matrix.scales) Prefetch(matrix.scales + column + kPanelWidth, kPanelWidth);
    for (int64_t done = 0; done < matrix.steps(); done += kBlockSteps) {
      int64_t steps = std::min(kBlockSteps, matrix.steps() - done);
      bool last = done + steps == matrix.steps();
      Panel weights = w.From(done);
      Cursor ahead = Coming(weights, steps, block.count);
      InTiles(block.count, [&](int64_t top, int64_t height) {
        if (last) epilogue.Fetch(block.listed + top, height);
        kTileOfHeight<Format>[height](block.inputs.From(top, Format::InputWords(done)), weights,
                                      steps, sums.From(top), done > 0, ahead);
        if (last) epilogue.Apply(sums[top], block.listed + top, block.roundings + top, height);
      });
    }
  }

 private:
  Rows<Word> Encode(const int64_t* listed, int64_t count, Rounding* roundings) const {
    thread_local Scratch scratch;
    int64_t stride = RoundUp(Format::InputWords(matrix.steps()), 16) + 16;  // Spreads cache sets.
    Rows<Word> inputs{scratch.Get<Word>(count * stride), stride};
    pool.Run(Parts(count, 4), 2 * matrix.depth(), [&](int64_t four) {
      thread_local Scratch scratch;
      float* row = scratch.Get<float>(matrix.depth());
      for (int64_t r = 4 * four; r < std::min(count, 4 * four + 4); ++r) {
        if (r + 1 < count)
          Prefetch(x + listed[r + 1] * matrix.inputs, std::min<int64_t>(matrix.inputs, 512));
        norm.Apply(x + listed[r] * matrix.inputs, matrix.inputs, row);
        std::fill(row + matrix.inputs, row + matrix.depth(), 0);
        roundings[r] = Format::EncodeInputs(row, matrix.depth(), inputs[r]);
      }
    });
    return inputs;
  }

  // Says which weights to prefetch. Several tiles share the prefetching of the next block. With a
  // row or two, it would disturb a good hardware prefetcher, so the cursor stays on one line.
  static Cursor Coming(Panel block, int64_t steps, int64_t rows) {
    uintptr_t distance = rows > kTileRows ? steps / kPlanes * kStepBytes : kLookAhead;
    bool moves = rows > 2 || NeedsPrefetching();
    uintptr_t stride = moves ? Parts(kStepBytes, Parts(rows, kTileRows)) : 0;
    return {uintptr_t(block[0]) + distance, uintptr_t(block[1]) + distance, stride};
  }
};
