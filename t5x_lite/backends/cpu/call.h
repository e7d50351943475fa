// A custom call's arrays, through XLA's C interface. Its C++ one takes far longer to compile.
#pragma once

#include <initializer_list>

#include "simd.h"
// In C++, GCC refuses this header's fields that are named after their types, unless it is found
// through -isystem.
#include "xla/ffi/api/c_api.h"

using Type = XLA_FFI_DataType;
constexpr Type kF32 = XLA_FFI_DataType_F32, kS32 = XLA_FFI_DataType_S32, kS8 = XLA_FFI_DataType_S8,
               kU16 = XLA_FFI_DataType_U16, kBool = XLA_FFI_DataType_PRED;

// An optional argument that is left out is an empty array.
struct Array : XLA_FFI_Buffer {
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
    return frame.args.size == arguments && frame.rets.size == results;
  }
  Array Argument(int64_t index) const { return {*static_cast<XLA_FFI_Buffer*>(frame.args.args[index])}; }
  Array Result(int64_t index = 0) const { return {*static_cast<XLA_FFI_Buffer*>(frame.rets.rets[index])}; }

  const XLA_FFI_CallFrame& frame;
};

// A handler returns null, or what is wrong with its arrays.
using Problem = const char*;
#define REQUIRE(condition) \
  if (!(condition)) return "A CPU kernel was given arrays that fail its check: " #condition

inline XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame, Problem (*handler)(Call)) {
  XLA_FFI_Extension_Base* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  FlushDenormals flush;
  Problem problem = handler({*frame});
  if (!problem) return nullptr;
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, problem,
                                  XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return frame->api->XLA_FFI_Error_Create(&error);
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define HANDLER(name)                                                                            \
  static Problem name##_handler(Call call);                                                      \
  EXPORTED XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return Handle(frame, name##_handler); } \
  static Problem name##_handler(Call call)
