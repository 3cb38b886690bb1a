// Calls a build's handlers as XLA would, so that tests on another kind of CPU can run them under an emulator.
// Its arguments are a library and a number of threads. emulator.py writes calls to its input, and reads the results.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

[[noreturn]] void Fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

void Receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);  // The tests are over.
}

int64_t ReceiveInteger() {
  int64_t value;
  Receive(&value, sizeof value);
  return value;
}

std::string ReceiveBytes() {
  std::string bytes(ReceiveInteger(), 0);
  Receive(bytes.data(), bytes.size());
  return bytes;
}

struct Array {
  XLA_FFI_DataType dtype = XLA_FFI_DataType(ReceiveInteger());
  std::string shape = ReceiveBytes(), bytes = ReceiveBytes();
  XLA_FFI_Buffer buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, bytes.data(),
                           int64_t(shape.size() / sizeof(int64_t)), reinterpret_cast<int64_t*>(shape.data())};
};

struct Attribute {
  std::string name = ReceiveBytes();
  Array value;
  XLA_FFI_ByteSpan span = {name.data(), name.size()};
  bool is_scalar = value.buffer.rank == 0;
  XLA_FFI_Scalar scalar = {value.dtype, value.buffer.data};
  XLA_FFI_Array array = {value.dtype, is_scalar ? 0 : size_t(value.buffer.dims[0]), value.buffer.data};
};

void ServeCall(void* library) {
  const auto handler = reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, ReceiveBytes().c_str()));
  if (!handler) Fail(dlerror());

  std::deque<Array> arrays;  // A deque never moves what it holds.
  std::vector<void*> arguments(ReceiveInteger());
  for (void*& argument : arguments) argument = &arrays.emplace_back().buffer;
  std::vector<void*> results(ReceiveInteger());
  std::vector<Array*> answers;
  for (void*& result : results) {
    const int64_t alias = ReceiveInteger();
    answers.push_back(alias < 0 ? &arrays.emplace_back() : &arrays[alias]);
    result = &answers.back()->buffer;
  }

  std::deque<Attribute> attributes;
  std::vector<XLA_FFI_AttrType> kinds;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (int64_t left = ReceiveInteger(); left > 0; --left) {
    Attribute& attribute = attributes.emplace_back();
    kinds.push_back(attribute.is_scalar ? XLA_FFI_AttrType_SCALAR : XLA_FFI_AttrType_ARRAY);
    names.push_back(&attribute.span);
    values.push_back(attribute.is_scalar ? static_cast<void*>(&attribute.scalar) : &attribute.array);
  }

  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) -> XLA_FFI_Error* { Fail(error->message); };
  std::vector argument_kinds(arguments.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_kinds(results.size(), XLA_FFI_RetType_BUFFER);
  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, nullptr, &api, nullptr, XLA_FFI_ExecutionStage_EXECUTE};
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(arguments.size()), argument_kinds.data(), arguments.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_kinds.data(), results.data()};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(values.size()), kinds.data(), names.data(), values.data()};
  handler(&frame);

  for (const Array* answer : answers) std::fwrite(answer->bytes.data(), 1, answer->bytes.size(), stdout);
  std::fflush(stdout);
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) Fail(dlerror());
  reinterpret_cast<void (*)(int)>(dlsym(library, "tomlm_set_threads"))(std::atoi(arguments[2]));
  for (;;) ServeCall(library);
}
