// The few steps that vector types cannot spell, or that compilers spell badly.
//
//   pack(a, b)          Narrows with signed saturation: in each lane, a's values and then b's.
//   fold(a, b, weight)  Packs low * weight + high, of the 16-bit halves of each value.
//   load_lanes(p, step) Lane i comes from p + i * step.
//   from_halves(h)      float16 to float32, in natural order. to_halves rounds to nearest even.
//   fused(a, b, c)      a * b + c. Only the portable build rounds the product.
//   any(v)              Whether a bit is set.
//   zero_extend(h)      Bytes to 16-bit values, in natural order. sign_extend keeps their signs.
//   stream(p, v)        An aligned store that bypasses the cache, until fence().
#ifndef FERRULE_CPU_SIMD_INTRINSICS_H_
#define FERRULE_CPU_SIMD_INTRINSICS_H_

#include "vector.h"

#if defined(FERRULE_ISA_Avx512) || defined(FERRULE_ISA_Avx2)
#define FERRULE_X86
// GCC 12 warns about its own placeholders for undefined vectors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(FERRULE_ISA_Neon)
#include <arm_neon.h>
#endif

namespace ferrule::cpu {
namespace {

#if defined(FERRULE_X86)

FERRULE_INLINE __m256i load_two_lanes(const void* from, int64_t step) {
  const __m256i first = _mm256_castsi128_si256(load<__m128i>(from));
  return _mm256_inserti128_si256(first, load<__m128i>(bytes_after(from, step)), 1);
}

#if defined(FERRULE_ISA_Avx512)
#define FERRULE_MM(name) _mm512_##name
using Whole = __m512i;
using Floats = __m512;
using Half = __m256i;
using HalfFloats = __m256;
FERRULE_INLINE Whole join(Half low, Half high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
FERRULE_INLINE Half low_half(Whole whole) { return _mm512_castsi512_si256(whole); }
FERRULE_INLINE Half high_half(Whole whole) { return _mm512_extracti64x4_epi64(whole, 1); }
FERRULE_INLINE bool any_bit(Whole value) { return _mm512_test_epi32_mask(value, value) != 0; }
FERRULE_INLINE void stream(void* to, U8 value) {
  _mm512_stream_si512(static_cast<Whole*>(to), (Whole)value);
}
FERRULE_INLINE U8 load_lanes(const void* from, int64_t step) {
  return (U8)join(load_two_lanes(from, step), load_two_lanes(bytes_after(from, 2 * step), step));
}
#else
#define FERRULE_MM(name) _mm256_##name
using Whole = __m256i;
using Floats = __m256;
using Half = __m128i;
using HalfFloats = __m128;
FERRULE_INLINE Whole join(Half low, Half high) { return _mm256_set_m128i(high, low); }
FERRULE_INLINE Half low_half(Whole whole) { return _mm256_castsi256_si128(whole); }
FERRULE_INLINE Half high_half(Whole whole) { return _mm256_extracti128_si256(whole, 1); }
FERRULE_INLINE bool any_bit(Whole value) { return !_mm256_testz_si256(value, value); }
FERRULE_INLINE void stream(void* to, U8 value) {
  _mm256_stream_si256(static_cast<Whole*>(to), (Whole)value);
}
FERRULE_INLINE U8 load_lanes(const void* from, int64_t step) {
  return (U8)load_two_lanes(from, step);
}
#endif

FERRULE_INLINE void fence() { _mm_sfence(); }
template <typename V>
FERRULE_INLINE bool any(V value) {
  return any_bit((Whole)value);
}
FERRULE_INLINE F32 fused(F32 a, F32 b, F32 c) {
  return (F32)FERRULE_MM(fmadd_ps)((Floats)a, (Floats)b, (Floats)c);
}
FERRULE_INLINE U16 zero_extend(HalfBytes bytes) {
  return (U16)FERRULE_MM(cvtepu8_epi16)((Half)bytes);
}
FERRULE_INLINE I16 sign_extend(HalfBytes bytes) {
  return (I16)FERRULE_MM(cvtepi8_epi16)((Half)bytes);
}
FERRULE_INLINE F64 load_doubles(const float* from) {
  return (F64)FERRULE_MM(cvtps_pd)(load<HalfFloats>(from));
}

template <bool Woven>
struct PackedOrder {
  static constexpr int source(int i, int) {
    return Woven ? i % kLanes * 4 + i / kLanes : i / 2 % kLanes * 4 + i % 2;
  }
};

// Each pair of codes becomes a byte. `Woven` codes are as two packs leave them.
template <bool Woven>
FERRULE_INLINE HalfBytes pack_nibbles(U8 codes) {
  const Whole pairs = FERRULE_MM(maddubs_epi16)((Whole)codes, (Whole)splat<I16>(0x1001));
  const Whole bytes = FERRULE_MM(packus_epi16)(pairs, pairs);
  return (HalfBytes)low_half(shuffle<PackedOrder<Woven>, uint32_t>(bytes, bytes));
}

FERRULE_INLINE I16 pack(I32 a, I32 b) { return (I16)FERRULE_MM(packs_epi32)((Whole)a, (Whole)b); }
FERRULE_INLINE I8 pack(I16 a, I16 b) { return (I8)FERRULE_MM(packs_epi16)((Whole)a, (Whole)b); }

FERRULE_INLINE I16 fold(I32 a, I32 b, int16_t weight) {
  const auto weights = (Whole)splat<I32>(0x10000 + weight);
  return pack((I32)FERRULE_MM(madd_epi16)((Whole)a, weights),
              (I32)FERRULE_MM(madd_epi16)((Whole)b, weights));
}

FERRULE_INLINE Pair from_halves(I16 halves) {
  return {(F32)FERRULE_MM(cvtph_ps)(low_half((Whole)halves)),
          (F32)FERRULE_MM(cvtph_ps)(high_half((Whole)halves))};
}

FERRULE_INLINE I16 to_halves(Pair values) {
  return (I16)join(FERRULE_MM(cvtps_ph)((Floats)values.low, _MM_FROUND_TO_NEAREST_INT),
                   FERRULE_MM(cvtps_ph)((Floats)values.high, _MM_FROUND_TO_NEAREST_INT));
}

#else  // One lane.

FERRULE_INLINE void fence() {}
template <typename V>
FERRULE_INLINE bool any(V value) {
  return (((U64)value)[0] | ((U64)value)[1]) != 0;
}
FERRULE_INLINE U16 zero_extend(HalfBytes bytes) {
  return (U16)zip_low<uint8_t>(U64{load<uint64_t>(&bytes), 0}, U64{});
}
FERRULE_INLINE I16 sign_extend(HalfBytes bytes) {
  return (I16)zip_low<uint8_t>(U64{}, U64{load<uint64_t>(&bytes), 0}) >> 8;
}
FERRULE_INLINE F64 load_doubles(const float* from) {
  return __builtin_convertvector(load<Vector<float, kBytes / 2> >(from), F64);
}
template <bool Woven>
FERRULE_INLINE HalfBytes pack_nibbles(U8 codes) {
  return __builtin_convertvector((U16)codes | (U16)codes >> 4, HalfBytes);
}
FERRULE_INLINE void stream(void* to, U8 value) { store(to, value); }
FERRULE_INLINE U8 load_lanes(const void* from, int64_t) { return load<U8>(from); }

FERRULE_INLINE I16 fold(I32 a, I32 b, int16_t weight) {
  return (I16)shuffle<Unzip<0>, int16_t>(a, b) * weight + (I16)shuffle<Unzip<1>, int16_t>(a, b);
}

#if defined(FERRULE_ISA_Neon)

FERRULE_INLINE F32 fused(F32 a, F32 b, F32 c) {
  return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

FERRULE_INLINE I16 pack(I32 a, I32 b) {
  return (I16)vqmovn_high_s32(vqmovn_s32((int32x4_t)a), (int32x4_t)b);
}

FERRULE_INLINE I8 pack(I16 a, I16 b) {
  return (I8)vqmovn_high_s16(vqmovn_s16((int16x8_t)a), (int16x8_t)b);
}

FERRULE_INLINE Pair from_halves(I16 halves) {
  const auto both = (float16x8_t)halves;
  return {(F32)vcvt_f32_f16(vget_low_f16(both)), (F32)vcvt_high_f32_f16(both)};
}

FERRULE_INLINE I16 to_halves(Pair values) {
  return (I16)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)values.low), (float32x4_t)values.high);
}

#else

FERRULE_INLINE F32 fused(F32 a, F32 b, F32 c) { return a * b + c; }

template <typename Narrow, typename V>
FERRULE_INLINE Vector<Narrow> saturate(V a, V b) {
  const V top = splat<V>((1 << (8 * sizeof(Narrow) - 1)) - 1);
  return (Vector<Narrow>)shuffle<Unzip<0>, Narrow>(max(min(a, top), ~top), max(min(b, top), ~top));
}

FERRULE_INLINE I16 pack(I32 a, I32 b) { return saturate<int16_t>(a, b); }
FERRULE_INLINE I8 pack(I16 a, I16 b) { return saturate<int8_t>(a, b); }

// `raised` has a float16 in its upper bits.
FERRULE_INLINE F32 from_half(I32 raised) {
  const I32 magnitude = (raised & INT32_MAX) >> 3;
  const auto subnormal = (I32)((F32)(magnitude + (113 << 23)) - 0x1p-14f);
  const I32 normal = magnitude >= 31 << 23 ? magnitude | 255 << 23 : magnitude + (112 << 23);
  return (F32)((magnitude < 1 << 23 ? subnormal : normal) | (raised & INT32_MIN));
}

FERRULE_INLINE Pair from_halves(I16 halves) {
  return {from_half((I32)zip_low<int16_t>(I16{}, halves)),
          from_half((I32)zip_high<int16_t>(I16{}, halves))};
}

FERRULE_INLINE I32 to_half(F32 value) {
  const I32 magnitude = (I32)value & INT32_MAX;
  const I32 bounded = min(magnitude, splat<I32>(143 << 23));
  const I32 normal = (bounded - (112 << 23) + 0xFFF + (bounded >> 13 & 1)) >> 13;
  const I32 subnormal = (I32)((F32)bounded + 0.5f) - bits_of(0.5f);
  const I32 half = magnitude > 255 << 23 ? 0x7E00 : bounded < 113 << 23 ? subnormal : normal;
  return half | ((I32)value >> 16 & 0x8000);
}

FERRULE_INLINE I16 to_halves(Pair values) {
  return (I16)shuffle<Unzip<0>, int16_t>(to_half(values.low), to_half(values.high));
}

#endif
#endif

#if defined(FERRULE_ISA_Avx512) && !defined(FERRULE_EMULATED)
// sum + a0 * b0 + a1 * b1, where each element of a and b is two bfloat16. Subnormals count as zero.
// It is assembly, because the rest of this build must run without that extension.
FERRULE_INLINE F32 fused_pairs(F32 a, F32 b, F32 sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
// Intel's processors take longer for it than for two multiply-adds.
inline bool has_fast_pairs() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
}
#endif

// kBytes codes from half as many bytes.
FERRULE_INLINE U8 unpack_nibbles(const void* packed) {
  const U16 pairs = zero_extend(load<HalfBytes>(packed));
  return (U8)((pairs | pairs << 4) & 0x0F0F);
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_INTRINSICS_H_
