// The few layouts of XLA's stable binary interface, version 0, that a custom call needs.
//
// With these, building takes no JAX, and one library serves every release of it. The tests' driver
// calls the handlers through XLA's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xla {

enum Type : int32_t { kBool = 1, kS8 = 2, kS32 = 4, kU16 = 7, kF32 = 11 };
constexpr int32_t kMetadataQuery = 1, kInvalidArgument = 3;

struct Query;

// How most of the structures start.
struct Header {
  size_t bytes;
  Query* extension;
};

struct Version {
  Header header;
  int32_t major, minor;
};

struct Metadata {
  size_t bytes;
  Version version;
  uint32_t traits;
};

struct Query {
  size_t bytes;
  int32_t kind;
  Query* next;
  Metadata* answer;
};

struct Buffer {
  Header header;
  Type dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct Buffers {
  Header header;
  int64_t count;
  const void* kinds;
  Buffer** items;
};

struct Failure {
  Header header;
  const char* message;
  int32_t code;
};

struct Runtime {
  Header header;
  Version version;
  const void* internals;
  void* (*make_error)(Failure*);
};

struct Frame {
  Header header;
  const Runtime* runtime;
  void* context;
  int32_t stage;
  Buffers arguments, results;
};

}  // namespace xla
