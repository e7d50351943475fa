// The kernels as XLA custom calls. `__init__.py` checks the shapes.
#include "attention.h"
#include "pages.h"
#include "products.h"
#include "selection.h"
#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using Floats = ffi::Buffer<ffi::F32>;
using Ids = ffi::Buffer<ffi::S32>;

namespace {

template <typename T>
T* Data(const Any& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

ffi::Error Project(Floats x, Any w, Floats scales, ffi::Result<Floats> y) {
  PreferHugePages(y->untyped_data(), y->size_bytes());
  auto multiply = [&](const auto* weights) {
    Product(x.typed_data(), weights, scales.typed_data(), y->typed_data(), w.dimensions()[0],
            w.dimensions()[1])
        .Run(x.dimensions()[0]);
  };
  if (w.element_type() == ffi::F32) {
    multiply(Data<float>(w));
  } else if (w.element_type() == ffi::BF16) {
    multiply(Data<Bfloat16>(w));
  } else {
    multiply(Data<int8_t>(w));
  }
  return ffi::Error::Success();
}

// Queries and the result are [batch, tokens, heads, dim]; keys and values are
// [batch, heads, entries, dim]; the bias is [batch or 1, heads or 1, tokens or 1, entries].
template <typename Entry>
void AttendAll(Floats queries, const Entry* keys, const Entry* values, Floats bias, float* out) {
  auto shape = queries.dimensions(), bias_shape = bias.dimensions();
  int64_t tokens = shape[1], heads = shape[2], dim = shape[3], entries = bias_shape[3];
  int64_t blocks = Parts(tokens, kPanelRows);
  Team::Run(shape[0] * heads * blocks, [&](int64_t task) {
    int64_t row = task / blocks / heads, head = task / blocks % heads;
    int64_t token = task % blocks * kPanelRows;
    int64_t memory = (row * heads + head) * entries * dim;
    int64_t query = ((row * tokens + token) * heads + head) * dim;
    int64_t bias_head = row % bias_shape[0] * bias_shape[1] + head % bias_shape[1];
    int64_t bias_row = bias_head * bias_shape[2] + token % bias_shape[2];
    Attention<Entry>{queries.typed_data() + query,
                     keys + memory,
                     values + memory,
                     bias.typed_data() + bias_row * entries,
                     out + query,
                     std::min<int64_t>(kPanelRows, tokens - token),
                     entries,
                     dim,
                     heads * dim,
                     bias_shape[2] > 1 ? entries : 0}
        .Run();
  });
}

ffi::Error Attend(Floats queries, Any keys, Any values, Floats bias, ffi::Result<Floats> out) {
  if (keys.element_type() == ffi::F32) {
    AttendAll(queries, Data<float>(keys), Data<float>(values), bias, out->typed_data());
  } else {
    AttendAll(queries, Data<Bfloat16>(keys), Data<Bfloat16>(values), bias, out->typed_data());
  }
  return ffi::Error::Success();
}

// Both are [batch, heads, entries, dim]. Row i of the result is row rows[i], cut or padded.
ffi::Error TakeRows(Any from, Ids rows, ffi::Result<Any> to) {
  PreferHugePages(to->untyped_data(), to->size_bytes());
  auto shape = to->dimensions();
  int64_t heads = shape[1], entry_bytes = shape[3] * ffi::ByteWidth(from.element_type());
  int64_t size = shape[2] * entry_bytes, old_size = from.dimensions()[2] * entry_bytes;
  Team::Run(shape[0] * heads, [&](int64_t task) {
    int64_t source = rows.typed_data()[task / heads] * heads + task % heads;
    char* start = Data<char>(*to) + task * size;
    char* end = std::copy_n(Data<char>(from) + source * old_size, std::min(size, old_size), start);
    std::fill(end, start + size, 0);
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
    ffi::Ffi::Bind().Arg<Floats>().Arg<Any>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_attend, Attend,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Any>().Arg<Any>().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_take_rows, TakeRows,
                              ffi::Ffi::Bind().Arg<Any>().Arg<Ids>().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(t5x_lite_log_normaliser, Normalise,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    t5x_lite_top_k, Select,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Ids>().Arg<Ids>().Ret<Floats>().Ret<Ids>());
