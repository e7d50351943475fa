// y = x * transpose(w) for row-major matrices. The weights are read where they lie.
#pragma once

#include "quantise.h"
#include "team.h"
#include "tiles.h"

// `columns` is a multiple of 16, and `depth` of 32. Only int8 weights have scales.
template <typename Weight>
class Product {
 public:
  Product(const float* x, const Weight* w, const float* scales, float* y, int64_t columns,
          int64_t depth)
      : x_(x), w_(w), scales_(scales), y_(y), columns_(columns), depth_(depth) {}

  // Padding and idle lanes are kept at zero, so skipping rows of zeros makes them nearly free.
  void Run(int64_t rows) {
    std::vector<int64_t> zeros;
    for (int64_t row = 0; row < rows; ++row) (IsZero(row) ? zeros : rows_).push_back(row);
    Team::Run(zeros.size(), [&](int64_t at) { std::fill_n(y_ + zeros[at] * columns_, columns_, 0); });
    int64_t count = rows_.size();
    if (kInt8) roundings_.resize(count);
    if (count <= kFewRows) return MultiplyFew(count);
    // A block's panels stay in the second-level cache while the weights stream past.
    int64_t panels = Parts(count, kPanelRows);
    int64_t most = std::max<int64_t>(2, kBlockBytes / (kPanelRows * depth_ * sizeof(Input)));
    int64_t height = Parts(panels, Parts(panels, most)) * kPanelRows;
    for (int64_t first = 0; first < count; first += height) {
      MultiplyMany(first, std::min(height, count - first));
    }
  }

 private:
  static constexpr bool kInt8 = std::is_same_v<Weight, int8_t>;
  using Input = std::conditional_t<kInt8, int8_t, float>;
  using Vector = std::conditional_t<kInt8, Words, Reals>;
  static constexpr int64_t kFewRows = 6, kBlockBytes = 256 << 10, kLookAhead = 4096;

  bool IsZero(int64_t row) const {
    for (int64_t at = 0; at < depth_; at += 8) {
      Reals v = Load(x_ + row * depth_ + at);
      if (_mm256_movemask_ps(_mm256_cmp_ps(v, Reals{}, _CMP_NEQ_UQ))) return false;
    }
    return true;
  }

  void Prepare(int64_t index, Input* to) {
    const float* row = x_ + rows_[index] * depth_;
    if constexpr (kInt8) {
      roundings_[index] = Quantise(row, depth_, to);
    } else {
      std::copy_n(row, depth_, to);
    }
  }

  Reals Rescaled(int64_t index, Vector sums, Reals column_scales) const {
    return _mm256_cvtepi32_ps(__m256i(sums)) * roundings_[index].scale * column_scales;
  }

  // Calls work(first column) for each 16 columns.
  template <typename Work>
  void AcrossColumns(Work work) const {
    int64_t width = std::clamp<int64_t>(columns_ / 32 / 16 * 16, 16, 256);
    Team::Run(Parts(columns_, width), [&](int64_t task) {
      int64_t end = std::min(columns_, (task + 1) * width);
      for (int64_t column = task * width; column < end; column += 16) work(column);
    });
  }

  void MultiplyFew(int64_t count) {
    if (count == 0) return;
    thread_local Scratch scratch;
    Input* inputs = scratch.Get<Input>(count * depth_);
    for (int64_t index = 0; index < count; ++index) Prepare(index, inputs + index * depth_);
    int64_t depth = depth_, tile_bytes = 4 * depth * sizeof(Weight);
    int64_t stride = Parts(tile_bytes, 2 * Parts(count, 2) * depth * sizeof(Input) / 32);
    AcrossColumns([&](int64_t first) {
      for (int64_t column = first; column < first + 16; column += 4) {
        const Weight* w = w_ + column * depth;
        Prefetcher<_MM_HINT_T0> ahead{Bytes(w) + std::max(kLookAhead, tile_bytes), stride};
        InPairs(count, [&](int64_t top, auto height) {
          DotTile<height>(inputs + top * depth, depth, {w, w + depth, w + 2 * depth, w + 3 * depth},
                          depth, ahead, [&](int r, Vector sums) { Write4(top + r, column, sums); });
        });
      }
    });
  }

  void Write4(int64_t index, int64_t column, Vector sums) const {
    Reals values = Reals(sums);
    if constexpr (kInt8) {
      sums -= roundings_[index].excess;
      __m128 four = _mm_loadu_ps(scales_ + column);
      values = Rescaled(index, sums, _mm256_broadcast_ps(&four));
    }
    _mm_storeu_ps(y_ + rows_[index] * columns_ + column, _mm256_castps256_ps128(values));
  }

  void MultiplyMany(int64_t first, int64_t count) {
    int64_t panels = Parts(count, kPanelRows), steps = depth_ * sizeof(Input) / 4;
    auto height = [&](int64_t panel) {
      return std::min<int64_t>(kPanelRows, count - panel * kPanelRows);
    };
    thread_local Scratch scratch;
    int64_t panel_size = 2 * (steps + (kInt8 ? steps / kRunSteps : 0));
    Vector* packed = scratch.Get<Vector>(panels * panel_size);
    Team::Run(panels, [&](int64_t panel) {
      PackPanel(first + panel * kPanelRows, height(panel), steps, packed + panel * panel_size);
    });
    int64_t group_bytes = 16 * depth_ * sizeof(Weight);
    int64_t advances = (count <= 8 ? 4 : 3) * panels * steps / kPanelSteps;
    int64_t stride = std::min<int64_t>(64, Parts(group_bytes, advances));
    AcrossColumns([&](int64_t column) {
      Prefetcher<_MM_HINT_T1> ahead{Bytes(w_ + column * depth_) + group_bytes, stride};
      auto from = [w = Staged(column), steps](int first) {
        return [w = w + first * steps, steps](int c, int64_t k) {
          return Vector(_mm256_broadcast_ss(w + c * steps + k));
        };
      };
      for (int64_t panel = 0; panel < panels; ++panel) {
        Vector sums[2 * 16];
        PanelTimes16(packed + panel * panel_size, height(panel), steps, from, ahead, sums);
        Unpack16(sums, height(panel), [&](int64_t r, int c, Vector eight) {
          Write8(first + panel * kPanelRows + r, column + c, eight);
        });
      }
    });
  }

  void PackPanel(int64_t first, int64_t count, int64_t steps, Vector* panel) {
    thread_local Scratch scratch;
    Input* prepared = scratch.Get<Input>(count * depth_);
    for (int64_t r = 0; kInt8 && r < count; ++r) Prepare(first + r, prepared + r * depth_);
    auto row = [&](int64_t r) {
      return kInt8 ? reinterpret_cast<float*>(prepared + r * depth_) : x_ + rows_[first + r] * depth_;
    };
    Pack(row, count, steps, reinterpret_cast<Reals*>(panel));
    if constexpr (kInt8) AddStarts(panel, steps);
  }

  // 16 rows of weights, converted once for all the panels. The floats stand for any 32 bits.
  const float* Staged(int64_t column) const {
    const Weight* w = w_ + column * depth_;
    if constexpr (std::is_same_v<Weight, float>) return w;
    thread_local Scratch scratch;
    Input* staged = scratch.Get<Input>(16 * depth_);
    for (int64_t at = 0, end = 16 * depth_; at < end; at += sizeof(Vector) / sizeof(Input)) {
      Store(staged + at, LoadWeights(w + at));
    }
    return reinterpret_cast<float*>(staged);
  }

  void Write8(int64_t index, int64_t column, Vector sums) const {
    Reals values = Reals(sums);
    if constexpr (kInt8) values = Rescaled(index, sums, Load(scales_ + column));
    Store(y_ + rows_[index] * columns_ + column, values);
  }

  static const char* Bytes(const Weight* w) { return reinterpret_cast<const char*>(w); }

  const float* x_;
  const Weight* w_;
  const float* scales_;
  float* y_;
  int64_t columns_, depth_;
  std::vector<int64_t> rows_;  // Those that are not zero. An `index` counts these.
  std::vector<Rounding> roundings_;
};
