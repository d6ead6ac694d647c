// The thread's floating-point control register: rounding, flushing to zero, and traps.
#ifndef FERRULE_CPU_RUNTIME_FLOAT_MODE_H_
#define FERRULE_CPU_RUNTIME_FLOAT_MODE_H_

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "Ferrule supports x86-64 and aarch64"
#endif

namespace ferrule::cpu {

// Holds a mode for as long as it lives.
class FloatMode {
 public:
#if defined(__x86_64__)
  static constexpr uint64_t kIeee = 0x1F80;
  static uint64_t current() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kIeee = 0;
  static uint64_t current() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  explicit FloatMode(uint64_t mode) : outer_(current()) { set(mode); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { set(outer_); }

 private:
  uint64_t outer_;
};

}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_RUNTIME_FLOAT_MODE_H_
