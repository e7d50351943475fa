// A custom call's arrays, and how a handler checks them.
#pragma once

#include <initializer_list>

#include "simd.h"
#include "xla.h"

using xla::Type, xla::kBool, xla::kS8, xla::kS32, xla::kU16, xla::kF32;

// An optional argument that is left out is an empty array.
struct Array : xla::Buffer {
  int64_t size() const {
    int64_t size = 1;
    for (int64_t axis = 0; axis < rank; ++axis) size *= dims[axis];
    return size;
  }
  int64_t width() const { return rank ? dims[rank - 1] : 1; }
  int64_t rows() const { return width() ? size() / width() : 0; }

  bool Is(Type type, std::initializer_list<int64_t> shape) const {
    return dtype == type && std::equal(shape.begin(), shape.end(), dims, dims + rank);
  }
  bool Holds(Type type, int64_t count) const { return dtype == type && size() == count; }
  bool HoldsRows(Type type, int64_t count, int64_t of) const {
    return width() == of && Holds(type, count * of);
  }
  bool MayHold(Type type, int64_t count) const { return size() == 0 || Holds(type, count); }

  template <typename T = float>
  T* Data() const {
    return size() ? static_cast<T*>(data) : nullptr;
  }
};

struct Call {
  bool Has(int64_t arguments, int64_t results) const {
    return frame.arguments.count == arguments && frame.results.count == results;
  }
  Array Argument(int64_t index) const { return {*frame.arguments.items[index]}; }
  Array Result(int64_t index = 0) const { return {*frame.results.items[index]}; }

  const xla::Frame& frame;
};

// A handler returns null, or what is wrong with its arrays.
using Problem = const char*;
#define REQUIRE(condition) \
  if (!(condition)) return "A CPU kernel was given arrays that fail its check: " #condition

inline int interface_version;

inline void* Handle(xla::Frame* frame, Problem (*handler)(Call)) {
  if (xla::Query* query = frame->header.extension; query && query->kind == xla::kMetadataQuery) {
    query->answer->version = {{sizeof(xla::Version), nullptr}, 0, interface_version};
    query->answer->traits = 0;
    return nullptr;
  }
  FlushDenormals flush;
  xla::Failure failure{{sizeof failure, nullptr}, handler({*frame}), xla::kInvalidArgument};
  return failure.message ? frame->runtime->make_error(&failure) : nullptr;
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define HANDLER(name)                                                              \
  static Problem name##_handler(Call call);                                        \
  EXPORTED void* name(xla::Frame* frame) { return Handle(frame, name##_handler); } \
  static Problem name##_handler(Call call)
