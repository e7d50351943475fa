// The kernels as XLA custom calls. `__init__.py` checks the shapes.
#include "attention.h"
#include "pages.h"
#include "products.h"
#include "selection.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ids = ffi::Buffer<ffi::S32>;

namespace {

ffi::Error Project(Floats x, ffi::AnyBuffer w, Floats scales, ffi::Result<Floats> y) {
  PreferHugePages(y->untyped_data(), y->size_bytes());
  auto multiply = [&](const auto* weights) {
    Product(x.typed_data(), weights, scales.typed_data(), y->typed_data(), w.dimensions()[0],
            w.dimensions()[1])
        .Run(x.dimensions()[0]);
  };
  if (w.element_type() == ffi::F32) {
    multiply(static_cast<const float*>(w.untyped_data()));
  } else if (w.element_type() == ffi::BF16) {
    multiply(static_cast<const Bfloat16*>(w.untyped_data()));
  } else {
    multiply(static_cast<const int8_t*>(w.untyped_data()));
  }
  return ffi::Error::Success();
}

// Queries and the result are [batch, tokens, heads, dim]; keys and values are
// [batch, heads, entries, dim]; the bias is [batch or 1, heads or 1, tokens or 1, entries].
ffi::Error Attend(Floats queries, Floats keys, Floats values, Floats bias, ffi::Result<Floats> out) {
  auto shape = queries.dimensions(), bias_shape = bias.dimensions();
  int64_t tokens = shape[1], heads = shape[2], dim = shape[3], entries = keys.dimensions()[2];
  int64_t blocks = Parts(tokens, kPanelRows);
  Team::Run(shape[0] * heads * blocks, [&](int64_t task) {
    int64_t row = task / blocks / heads, head = task / blocks % heads;
    int64_t token = task % blocks * kPanelRows;
    int64_t memory = (row * heads + head) * entries * dim;
    int64_t query = ((row * tokens + token) * heads + head) * dim;
    int64_t bias_head = row % bias_shape[0] * bias_shape[1] + head % bias_shape[1];
    int64_t bias_row = bias_head * bias_shape[2] + token % bias_shape[2];
    Attention{queries.typed_data() + query,
              keys.typed_data() + memory,
              values.typed_data() + memory,
              bias.typed_data() + bias_row * entries,
              out->typed_data() + query,
              std::min<int64_t>(kPanelRows, tokens - token),
              entries,
              dim,
              heads * dim,
              bias_shape[2] > 1 ? entries : 0}
        .Run();
  });
  return ffi::Error::Success();
}

// Both are [batch, heads, entries, dim]. Row i of the result is row rows[i], cut or padded.
ffi::Error TakeRows(Floats from, Ids rows, ffi::Result<Floats> to) {
  PreferHugePages(to->untyped_data(), to->size_bytes());
  auto shape = to->dimensions();
  int64_t heads = shape[1], size = shape[2] * shape[3], old_size = from.dimensions()[2] * shape[3];
  Team::Run(shape[0] * heads, [&](int64_t task) {
    int64_t source = rows.typed_data()[task / heads] * heads + task % heads;
    float* start = to->typed_data() + task * size;
    float* end = std::copy_n(from.typed_data() + source * old_size, std::min(size, old_size), start);
    std::fill(end, start + size, 0.0f);
  });
  return ffi::Error::Success();
}

ffi::Error Normalise(Floats logits, ffi::Result<Floats> out) {
  int64_t size = logits.dimensions().back();
  Team::Run(out->element_count(), [&](int64_t row) {
    out->typed_data()[row] = LogSumExp(logits.typed_data() + row * size, size);
  });
  return ffi::Error::Success();
}

ffi::Error Select(Floats scores, Ids banned, Ids ends, ffi::Result<Floats> values,
                  ffi::Result<Ids> ids) {
  int64_t size = scores.dimensions().back(), count = ids->dimensions().back();
  Team::Run(banned.element_count(), [&](int64_t row) {
    TopK(scores.typed_data() + row * size, size, banned.typed_data()[row], ends.typed_data()[row],
         count, values->typed_data() + row * count, ids->typed_data() + row * count);
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_project, Project,
    ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_attend, Attend,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_take_rows, TakeRows,
                              ffi::Ffi::Bind().Arg<Floats>().Arg<Ids>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_log_normaliser, Normalise,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_top_k, Select,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Ids>().Arg<Ids>().Ret<Floats>().Ret<Ids>());
