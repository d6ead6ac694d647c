// Lets XLA's CPU client call a handler for CUDA: it supplies the stream and the device's ordinal.
#include <xla/ffi/api/c_api.h>

namespace {
XLA_FFI_Handler* handler;
void* stream;
int ordinal;
}  // namespace

extern "C" void pretend(XLA_FFI_Handler* cuda_handler, void* given_stream, int given_ordinal) {
  handler = cuda_handler;
  stream = given_stream;
  ordinal = given_ordinal;
}

extern "C" XLA_FFI_Error* forward(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = ordinal;
    return nullptr;
  };
  XLA_FFI_CallFrame changed = *frame;
  changed.api = &api;
  return handler(&changed);
}
