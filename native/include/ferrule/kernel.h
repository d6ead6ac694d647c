// Everything that the author of a kernel needs. It depends on TVM FFI's C API alone.
// It needs C++17. Names in ferrule::detail may change.
//
//   void scale(ferrule::View<const float> x, float factor, ferrule::View<float> y) {
//     for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] * factor;
//   }
//   FERRULE_KERNEL(scale, scale, "cpu",
//                  "demo::scale(x: float32[...], factor: float) -> (y: float32[...])");
#ifndef FERRULE_KERNEL_H_
#define FERRULE_KERNEL_H_

#include <ferrule/arguments.h>
#include <ferrule/array.h>
#include <ferrule/element.h>
#include <ferrule/export.h>
#include <ferrule/parallel.h>
#include <ferrule/status.h>

// With the CUDA runtime in sight, exported functions also report a failed launch.
#if (defined(__CUDACC__) || defined(CUDART_VERSION)) && __has_include(<ferrule/cuda.h>)
#include <ferrule/cuda.h>
#endif

#endif  // FERRULE_KERNEL_H_
