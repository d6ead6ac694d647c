// The one XLA FFI handler, which serves every kernel on every platform.
//
// Its operands are the arrays that are not None, with the items of lists one by one. Its results
// are the `mut` arrays, then all the outputs that the call makes. ferrule/frameworks/jax writes
// these attributes:
//   kernel  the kernel's name
//   text    the str, dtype and tuple arguments, joined; a comma follows each number of a tuple.
//           An optional scalar starts with "0" if it is None, and else with "1"
//   values  an int64 for each argument: an int, a bool, a float's bits, the length of a text,
//           whether an array is present, or for a list that is, one more than its length
// On the CPU `values` may be empty. One more operand then holds those numbers, as pairs of uint32.
#pragma once

#include <Python.h>
#include <xla/ffi/api/c_api.h>

#include <string>
#include <unordered_map>

namespace ferrule::call {

XLA_FFI_Error* xla_cpu_handler(XLA_FFI_CallFrame* frame) noexcept;
XLA_FFI_Error* xla_cuda_handler(XLA_FFI_CallFrame* frame) noexcept;

// How errors become XLA's. Python fills it in at import.
struct ErrorTable {
  std::unordered_map<std::string, int> code_of_kind;
  PyObject* describe;  // exception -> (kind, message)
};
extern ErrorTable& error_table;

}  // namespace ferrule::call
