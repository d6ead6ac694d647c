// What the fast paths need from the hardware. The portable build does without them.
//
//   lookup(table, i)      Byte i of the lane's table for i below 16, and 0 from 128 up.
//   subtract_or_zero      Unsigned, saturating.
//   rounded_product(a, b) (a * b + 2^14) >> 15.
//   unless_zero(a, b)     a where b is positive, and 0 where it is 0.
//   pair_products(a, b)   The products of neighbours, added in 32 bits.
//   keep_in_order(sum)    Stops the compiler from regrouping a sum, which would cost registers.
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
FERRULE_INLINE I32 pair_products(I16 a, I16 b) {
  return (I32)FERRULE_MM(madd_epi16)((Whole)a, (Whole)b);
}
FERRULE_INLINE void keep_in_order([[maybe_unused]] I32& sum) {
#if !defined(FERRULE_EMULATED)
  asm("" : "+v"(sum));
#endif
}

#else

FERRULE_INLINE U8 lookup(U8 table, U8 index) { return vqtbl1q_u8(table, index); }
FERRULE_INLINE U16 subtract_or_zero(U16 a, U16 b) { return vqsubq_u16(a, b); }
FERRULE_INLINE I16 rounded_product(I16 a, I16 b) { return vqrdmulhq_s16(a, b); }
FERRULE_INLINE I32 pair_products(I16 a, I16 b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
FERRULE_INLINE void keep_in_order(I32& sum) { asm("" : "+w"(sum)); }

#endif

FERRULE_INLINE U8 unless_zero(U8 a, U8 b) {
#if defined(FERRULE_ISA_Avx2)
  return (U8)_mm256_sign_epi8((Whole)a, (Whole)b);
#else
  return b == 0 ? 0 : a;
#endif
}

// Each lane starts with the same `Count` bytes.
template <int Count>
FERRULE_INLINE U8 in_each_lane(const void* bytes) {
  if constexpr (Count == 16) {
    return load_lanes(bytes, 0);
  } else {
    using Word = std::conditional_t<Count == 8, uint64_t,
                                    std::conditional_t<Count == 4, uint32_t, uint16_t>>;
    return (U8)splat<Vector<Word>>(load<Word>(bytes));
  }
}

// The same 16 entries in each lane, of which the last 8 are 0.
FERRULE_INLINE U8 table_of(uint64_t first_eight) {
  return (U8)zip_low<uint64_t>(splat<U64>(first_eight), U64{});
}

}  // namespace
}  // namespace ferrule::cpu

#endif
#endif  // FERRULE_CPU_SIMD_LOOKUP_H_
