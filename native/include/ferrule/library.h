/* How a shared library describes its kernels: library ABI version 1, in plain C.
 *
 * Every later release of Ferrule opens a library of this version, so nothing here may change.
 * FERRULE_KERNEL implements it; another language can export the two functions itself, as
 * tests/sources/abi_v1.c does. The version also fixes these:
 *
 * Functions  __tvm_ffi_<symbol> is a TVM FFI function. It gets the arguments in declared order,
 *            and then the outputs.
 * Errors     A TVM FFI error has the kind "ferrule.<CODE>", such as "ferrule.OUT_OF_RANGE", or
 *            "ferrule.<CODE>:<result type>:<number>" for a result of CUDA or NCCL.
 * Threads    The TVM FFI global "ferrule.parallel_for" takes no arguments, and returns a pointer to
 *              void (int64_t count, int64_t grain,
 *                    void (*body)(void* context, int64_t begin, int64_t end), void* context)
 *            It is absent from a process that has not loaded Ferrule. */
#ifndef FERRULE_LIBRARY_H_
#define FERRULE_LIBRARY_H_

#include <stdint.h>

#define FERRULE_ABI_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

/* One implementation of one kernel. The strings are UTF-8, and live as long as the library. */
typedef struct FerruleKernelInfo {
  const char* symbol;    /* The TVM FFI function is exported as __tvm_ffi_<symbol>. */
  const char* backend;   /* "cpu", "cuda", ... */
  const char* signature; /* As ferrule.kernel takes it. */
  const struct FerruleKernelInfo* next; /* Null ends the list. */
} FerruleKernelInfo;

/* Read first. If it is a version that the reader does not know, nothing else is touched. */
uint32_t ferrule_abi_version(void);

/* The first kernel, or null. */
const FerruleKernelInfo* ferrule_kernels(void);

#ifdef __cplusplus
}
#endif

#endif /* FERRULE_LIBRARY_H_ */
