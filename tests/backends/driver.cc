// The kernels as a program, for an emulator or a sanitiser. `driver.py` sends it calls.
// Each array is allocated at its exact size, so that a sanitiser sees any access past its end.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "handlers.cc"
#include "xla/ffi/api/c_api.h"

using Handler = void* (*)(xla::Frame*);

static int64_t ReadNumber() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::exit(0);
  return number;
}

struct Received {
  // A result may have no content yet, or the memory of one of the arguments.
  Received(const std::vector<Received>* arguments) {
    buffer.dtype = XLA_FFI_DataType(ReadNumber());
    for (dims.resize(buffer.rank = ReadNumber()); int64_t& size : dims) size = ReadNumber();
    buffer.dims = dims.data();
    bytes.resize(ReadNumber(), -1);
    buffer.data = bytes.data();
    if (!arguments && !bytes.empty() && !std::fread(buffer.data, bytes.size(), 1, stdin))
      std::abort();
    if (int64_t alias = arguments ? ReadNumber() : -1; alias >= 0) {
      buffer.data = (*arguments)[alias].buffer.data;
    }
  }

  XLA_FFI_Buffer buffer{};
  std::vector<int64_t> dims;
  std::vector<char> bytes;
};

HANDLER(direct_pack) {
  int32_t* n = call.Argument(0).Data<int32_t>();
  pack(n[0], call.Result(0).Data<Word>(), call.Result(1).Data(), n[1], n[2], n[3], n[4],
       call.Argument(3).Data(), call.Argument(4).Data());
  return nullptr;
}

HANDLER(direct_threads) {
  set_threads(*call.Argument(0).Data<int32_t>());
  call.Result().Data<int32_t>()[0] = panel_width();
  call.Result().Data<int32_t>()[1] = weight_offset();
  return nullptr;
}

int main() {
#define NAMED(name) \
  {                 \
    #name, name     \
  }
  const std::map<std::string, Handler> handlers = {
      NAMED(embed),       NAMED(normalise),     NAMED(project),   NAMED(write_entries),
      NAMED(attend),      NAMED(empty_entries), NAMED(summarise), NAMED(top_k),
      NAMED(shortlist),
      NAMED(direct_pack), NAMED(direct_threads)};
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) -> XLA_FFI_Error* {
    std::fputs(error->message, stderr);
    std::abort();
  };
  while (true) {
    std::string name(ReadNumber(), 0);
    for (char& letter : name) letter = std::getchar();
    std::vector<Received> arguments, results;
    for (int64_t left = ReadNumber(); left > 0; --left) arguments.emplace_back(nullptr);
    for (int64_t left = ReadNumber(); left > 0; --left) results.emplace_back(&arguments);
    std::vector<void*> buffers;
    for (auto* group : {&arguments, &results}) {
      for (Received& each : *group) buffers.push_back(&each.buffer);
    }
    XLA_FFI_CallFrame frame{};
    frame.api = &api;
    frame.args.size = arguments.size(), frame.args.args = buffers.data();
    frame.rets.size = results.size(), frame.rets.rets = buffers.data() + arguments.size();
    handlers.at(name)(reinterpret_cast<xla::Frame*>(&frame));
    for (Received& each : results) {
      if (!each.bytes.empty()) std::fwrite(each.buffer.data, each.bytes.size(), 1, stdout);
    }
    std::fflush(stdout);
  }
}
