/* How a shared library describes its kernels: library ABI version 1, in plain C.
 *
 * Every later release of Ferrule opens a library of this version, so nothing here may change.
 * FERRULE_KERNEL implements it; another language can export the two functions itself. The version
 * also fixes how errors are named (Status::raise) and how the thread pool is found (parallel.h). */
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
