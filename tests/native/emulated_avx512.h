// Included first, this turns AVX-512 intrinsics into SIMDe's, which run on AVX2.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/setzero.h>
// The others need that one, and do not include it.
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/mulhrs.h>
#include <simde/x86/avx512/packs.h>
#include <simde/x86/avx512/packus.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/subs.h>
#include <simde/x86/avx512/test.h>

// SIMDe 0.7 misspells this alias.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7 lacks the rest. A conversion is that of each half.
template <typename To, typename Half, typename From, typename Convert>
static inline To by_halves(From from, Convert convert) {
  Half halves[2];
  std::memcpy(halves, &from, sizeof(from));
  const decltype(convert(halves[0])) converted[] = {convert(halves[0]), convert(halves[1])};
  To to;
  std::memcpy(&to, converted, sizeof(to));
  return to;
}

#define BY_HALVES(To, Half, from, result) \
  by_halves<To, Half>(from, [](Half half) { return result; })
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_pd
#undef _mm512_cvtepu8_epi16
#undef _mm512_stream_si512
#define _mm512_cvtph_ps(from) BY_HALVES(__m512, __m128i, from, _mm256_cvtph_ps(half))
#define _mm512_cvtps_ph(from, mode) BY_HALVES(__m256i, __m256, from, _mm256_cvtps_ph(half, mode))
#define _mm512_cvtps_pd(from) BY_HALVES(__m512d, __m128, from, _mm256_cvtps_pd(half))
#define _mm512_cvtepu8_epi16(from) BY_HALVES(__m512i, __m128i, from, _mm256_cvtepu8_epi16(half))
#undef _mm512_cvtepi8_epi16
#define _mm512_cvtepi8_epi16(from) BY_HALVES(__m512i, __m128i, from, _mm256_cvtepi8_epi16(half))
#define _mm512_stream_si512(to, value) stream_aligned(to, value)

static inline void stream_aligned(void* to, __m512i value) {
  if (reinterpret_cast<uintptr_t>(to) % sizeof(value) != 0) std::abort();
  std::memcpy(to, &value, sizeof(value));
}

// What the loops write as assembly, after the pseudocode of VDPBF16PS in Intel's manual.
#define FERRULE_EMULATED
static inline bool has_fast_pairs() { return true; }

template <typename F32>
static inline F32 fused_pairs(F32 a, F32 b, F32 sum) {
  typedef uint32_t U32 __attribute__((vector_size(64)));
  const auto flushed = [](U32 bits) {
    return (F32)((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
  };
  const auto add = [&](U32 left, U32 right) {
    sum = flushed((U32)_mm512_fmadd_ps(flushed(left), flushed(right), flushed((U32)sum)));
  };
  add((U32)a & 0xFFFF0000, (U32)b & 0xFFFF0000);
  add((U32)a << 16, (U32)b << 16);
  return sum;
}
