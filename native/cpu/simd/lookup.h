// What the bfloat16 fast paths need from the hardware. The portable build does without them.
//
//   lookup(table, i)      Byte i of the lane's table for i below 16, and 0 from 128 up.
//   subtract_or_zero      Unsigned, saturating.
//   rounded_product(a, b) (a * b + 2^14) >> 15.
//   unless_zero(a, b)     a where b is positive, and 0 where it is 0.
#ifndef FERRULE_CPU_SIMD_LOOKUP_H_
#define FERRULE_CPU_SIMD_LOOKUP_H_

#include "intrinsics.h"

#if !defined(FERRULE_ISA_Portable)
#define FERRULE_SHORTCUTS

namespace ferrule::cpu {
namespace {

#if defined(FERRULE_X86)

FERRULE_INLINE U8 lookup(U8 table, U8 index) {
  return (U8)FERRULE_MM(shuffle_epi8)((Whole)table, (Whole)index);
}
FERRULE_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return (U16)FERRULE_MM(subs_epu16)((Whole)a, (Whole)b);
}
FERRULE_INLINE I16 rounded_product(I16 a, I16 b) {
  return (I16)FERRULE_MM(mulhrs_epi16)((Whole)a, (Whole)b);
}

#else

FERRULE_INLINE U8 lookup(U8 table, U8 index) { return vqtbl1q_u8(table, index); }
FERRULE_INLINE U16 subtract_or_zero(U16 a, U16 b) { return vqsubq_u16(a, b); }
FERRULE_INLINE I16 rounded_product(I16 a, I16 b) { return vqrdmulhq_s16(a, b); }

#endif

FERRULE_INLINE U8 unless_zero(U8 a, U8 b) {
#if defined(FERRULE_ISA_Avx2)
  return (U8)_mm256_sign_epi8((Whole)a, (Whole)b);
#else
  return b == 0 ? 0 : a;
#endif
}

// The same 16 entries in each lane, of which the last 8 are 0.
FERRULE_INLINE U8 table_of(uint64_t first_eight) {
  return (U8)zip_low<uint64_t>(splat<U64>(first_eight), U64{});
}

}  // namespace
}  // namespace ferrule::cpu

#endif
#endif  // FERRULE_CPU_SIMD_LOOKUP_H_
