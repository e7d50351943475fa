// The kernels as XLA custom calls. `__init__.py` checks the shapes.
#include <vector>

#include "attention.h"
#include "products.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

namespace {

int64_t Parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

// The encoder keeps its padding at zero, so skipping rows of zeros makes padding nearly free.
template <typename Input, typename Weight>
void MultiplyNonZero(const Input* x, int64_t rows, const Weight* w, int64_t columns, int64_t depth,
                     float* y, int64_t y_stride) {
  auto is_zero = [&](int64_t row) {
    // A float's sign does not count.
    const __m256i bits = _mm256_set1_epi32(sizeof(Input) == 1 ? -1 : 0x7fffffff);
    auto* start = reinterpret_cast<const int8_t*>(x + row * depth);
    for (size_t at = 0; at < depth * sizeof(Input); at += 32) {
      if (!_mm256_testz_si256(Load(start + at), bits)) return false;
    }
    return true;
  };
  for (int64_t first = 0; first < rows;) {
    int64_t end = first;
    while (end < rows && !is_zero(end)) ++end;
    if (end > first) {
      Multiply(x + first * depth, end - first, depth, w, columns, depth, y + first * y_stride,
               y_stride);
    }
    if (end < rows) std::fill_n(y + end * y_stride, columns, 0.0f);
    first = end + 1;
  }
}

// A task's rows of x stay in the second-level cache while its weights stream past.
template <typename Input, typename Weight, typename Finish>
void MultiplyInTasks(const Input* x, const Weight* w, Floats& y, int64_t depth, Finish finish) {
  int64_t rows = y.dimensions()[0], columns = y.dimensions()[1];
  int64_t most_rows = std::max<int64_t>(6, (192 << 10) / (depth * sizeof(Input)) / 6 * 6);
  int64_t task_rows = Parts(Parts(rows, Parts(rows, most_rows)), 6) * 6;
  int64_t task_columns = std::clamp<int64_t>(columns / 16 / 16 * 16, 32, 256);
  int64_t across = Parts(columns, task_columns);
  Team::Run(Parts(rows, task_rows) * across, [&](int64_t task) {
    int64_t row = task / across * task_rows, column = task % across * task_columns;
    int64_t height = std::min(task_rows, rows - row);
    int64_t width = std::min(task_columns, columns - column);
    float* out = y.typed_data() + row * columns + column;
    MultiplyNonZero(x + row * depth, height, w + column * depth, width, depth, out, columns);
    for (int64_t r = 0; r < height; ++r) finish(out + r * columns, row + r, column, width);
  });
}

ffi::Error Project(Floats x, ffi::AnyBuffer w, ffi::Result<Floats> y) {
  auto multiply = [&](const auto* weights) {
    MultiplyInTasks(x.typed_data(), weights, *y, x.dimensions()[1], [](auto...) {});
  };
  if (w.element_type() == ffi::F32) {
    multiply(static_cast<const float*>(w.untyped_data()));
  } else {
    multiply(static_cast<const Bfloat16*>(w.untyped_data()));
  }
  return ffi::Error::Success();
}

ffi::Error ProjectInt8(Floats x, ffi::Buffer<ffi::S8> w, Floats scales, ffi::Result<Floats> y,
                       ffi::Result<ffi::Buffer<ffi::S8>> scratch) {
  constexpr int64_t kTaskRows = 16;
  int64_t rows = x.dimensions()[0], depth = x.dimensions()[1];
  int8_t* rounded = scratch->typed_data();
  std::vector<Rounded> roundings(rows);
  Team::Run(Parts(rows, kTaskRows), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      roundings[row] = Quantise(x.typed_data() + row * depth, depth, rounded + row * depth);
    }
  });
  auto rescale = [&](float* out, int64_t row, int64_t column, int64_t width) {
    const float* column_scales = scales.typed_data() + column;
    auto [scale, shortfall] = roundings[row];
    for (int64_t at = 0; at < width; ++at) {
      out[at] = (out[at] + shortfall) * scale * column_scales[at];
    }
  };
  MultiplyInTasks(rounded, w.typed_data(), *y, depth, rescale);
  return ffi::Error::Success();
}

// Queries and the result are [batch, tokens, heads, dim]; keys and values are
// [batch, heads, entries, dim]; the bias is [batch or 1, heads or 1, tokens or 1, entries].
ffi::Error Attend(Floats queries, Floats keys, Floats values, Floats bias, ffi::Result<Floats> out) {
  auto shape = queries.dimensions(), bias_shape = bias.dimensions();
  int64_t tokens = shape[1], heads = shape[2], dim = shape[3], entries = keys.dimensions()[2];
  int64_t blocks = Parts(tokens, Head::kMaxQueries);
  Team::Run(shape[0] * heads * blocks, [&](int64_t task) {
    int64_t row = task / blocks / heads, head = task / blocks % heads;
    int64_t token = task % blocks * Head::kMaxQueries;
    int64_t memory = (row * heads + head) * entries * dim;
    int64_t query = ((row * tokens + token) * heads + head) * dim;
    int64_t bias_head = row % bias_shape[0] * bias_shape[1] + head % bias_shape[1];
    int64_t bias_row = bias_head * bias_shape[2] + token % bias_shape[2];
    Head{keys.typed_data() + memory, values.typed_data() + memory, entries, dim}.Attend(
        queries.typed_data() + query, std::min(Head::kMaxQueries, tokens - token), heads * dim,
        bias.typed_data() + bias_row * entries, bias_shape[2] > 1 ? entries : 0,
        out->typed_data() + query);
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_project, Project,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_project_int8, ProjectInt8,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<ffi::Buffer<ffi::S8>>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Ret<ffi::Buffer<ffi::S8>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_attend, Attend,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
