// From block maxima to scales and multipliers, and from scales to factors: a block per element.
#ifndef FERRULE_CPU_SIMD_SCALES_H_
#define FERRULE_CPU_SIMD_SCALES_H_

#include "rounding.h"

namespace ferrule::cpu {
namespace {

// 2^(code - 127), which is subnormal for 0.
FERRULE_INLINE F32 e8m0_value(I32 code) { return (F32)max(code << 23, splat<I32>(1 << 22)); }

class MxScales {
 public:
  // The codes that a search tries, and their offsets from the default.
  static constexpr int kFirstCode = 0, kLastCode = 254, kFirstOffset = -1, kLastOffset = -1;

  FERRULE_INLINE explicit MxScales(const Scaling& scaling)
      : rounds_up_(scaling.rule == Rule::kUp || scaling.rule == Rule::kSearch),
        reciprocal_(1 / scaling.element.max),
        carry_(scaling.rule == Rule::kThreshold ? bits_of(2) - bits_of(scaling.threshold) : 0),
        emax_(scaling.element.emax) {}

  FERRULE_INLINE I32 code(F32 amax) const {
    if (!rounds_up_) return max((((I32)amax + carry_) >> 23) - emax_, I32{});
    const auto least = (I32)(amax * reciprocal_);
    return least > 1 << 22 ? min((least + 0x7FFFFF) >> 23, splat<I32>(kLastCode)) : 0;
  }
  FERRULE_INLINE F32 multiplier(I32 code) const { return e8m0_value(254 - code); }
  FERRULE_INLINE F32 default_multiplier(F32 amax) const { return multiplier(code(amax)); }
  FERRULE_INLINE F32 factor(I32 code) const { return code == 255 ? kQuietNan : e8m0_value(code); }

 private:
  bool rounds_up_;
  float reciprocal_;
  int32_t carry_, emax_;
};

class Nvfp4Scales {
 public:
  static constexpr int kFirstCode = 1, kLastCode = 0x7E, kFirstOffset = -2, kLastOffset = 6;

  FERRULE_INLINE explicit Nvfp4Scales(const Scaling& scaling)
      : scaling_(scaling),
        rounder_(scaling.scale_element),
        reciprocal_(1 / (scaling.element.max * scaling.scale_element.max)) {}

  FERRULE_INLINE I32 code(F32 amax) const { return rounder_.code(amax * scaling_.to_scale); }
  FERRULE_INLINE F32 multiplier(I32 code) const { return multiplier_of(rounder_.value_of(code)); }
  // The same as from the block's code, in fewer steps.
  FERRULE_INLINE F32 default_multiplier(F32 amax) const {
    return multiplier_of(rounder_.value(amax * scaling_.to_scale));
  }
  FERRULE_INLINE F32 factor(I32 code) const {
    const I32 magnitude = code & 0x7F;
    const auto signed_value = (F32)((U32)rounder_.value_of(magnitude) | (U32)code >> 7 << 31);
    const F32 scale = magnitude > kLastCode ? kQuietNan : signed_value;
    if (scaling_.tensor_scale == TensorScale::kDivisor) return scale / scaling_.tensor;
    const F32 product = scale * scaling_.tensor;
    return scaling_.tensor_scale == TensorScale::kAmax ? product * reciprocal_ : product;
  }

 private:
  FERRULE_INLINE F32 multiplier_of(F32 scale) const {
    return (F32)min((I32)(1 / (scale * scaling_.global_scale)), (I32)splat<F32>(kLargest));
  }

  Scaling scaling_;
  Rounder rounder_;
  float reciprocal_;
};

// The least value of `type` that is not below `scale`, kept finite and with a finite reciprocal.
FERRULE_INLINE F32 rounded_up(F32 scale, FloatType type) {
  if (type == FloatType::kBFloat16) {
    return (F32)(((I32)max(scale, splat<F32>(0x1p-126f)) + 0xFFFF) & ~0xFFFF);
  }
  const auto normal = (F32)(((I32)min(scale, splat<F32>(65504)) + 0x1FFF) & ~0x1FFF);
  const F32 nearest = scale + 0.5f - 0.5f;
  return scale >= 0x1p-14f ? normal : nearest < scale ? nearest + 0x1p-24f : nearest;
}

inline void choose_float_scales(const Scaling scaling, const float* maxima, int64_t count,
                                uint32_t* scales, float* multipliers) {
  const int32_t kept_bits = scaling.pow2 ? kInfinity : -1;
  for (int64_t i = 0; i < count; i += kFloats) {
    const F32 amax = max(splat<F32>(scaling.epsilon), load<F32>(maxima + i));
    const I32 usable = (amax > 0) & (amax <= kLargest);
    const F32 ratio = scaling.element.max / (usable ? amax : scaling.element.max);
    auto multiplier = (F32)((I32)(ratio > kLargest ? scaling.limit : ratio) & kept_bits);
    F32 scale = 1 / multiplier;
    if (scaling.scale_dtype != FloatType::kFloat32) {
      scale = rounded_up(scale, scaling.scale_dtype);
      multiplier = 1 / scale;
    }
    store(scales + i, scale);
    store(multipliers + i, multiplier);
  }
}

// Any multiplier gives a block of zeros the same codes, and 1 keeps it on the fast paths.
FERRULE_INLINE F32 unless_empty(F32 multiplier, F32 amax) {
  return (I32)amax == 0 ? 1 : multiplier;
}

template <typename Scales>
void choose_byte_scales(const Scaling& scaling, const float* maxima, int64_t count,
                        uint32_t* scales, float* multipliers) {
  const Scales format(scaling);
  for (int64_t i = 0; i < count; i += kFloats) {
    const F32 amax = load<F32>(maxima + i);
    store(scales + i, format.code(amax));
    store(multipliers + i, unless_empty(format.default_multiplier(amax), amax));
  }
}

inline void choose_scales(const Scaling& scaling, const float* maxima, int64_t count,
                          uint32_t* scales, float* multipliers) {
  if (scaling.scale_type == ScaleType::kE8M0) {
    choose_byte_scales<MxScales>(scaling, maxima, count, scales, multipliers);
  } else if (scaling.scale_type == ScaleType::kE4M3) {
    choose_byte_scales<Nvfp4Scales>(scaling, maxima, count, scales, multipliers);
  } else {
    choose_float_scales(scaling, maxima, count, scales, multipliers);
  }
}

inline void narrow_scales(const uint32_t* scales, int64_t count, char* bytes) {
  const auto chunk = [&](int64_t i) {
    return unweave(pack(load<I32>(scales + i), load<I32>(scales + i + kFloats))) - 128;
  };
  for (int64_t i = 0; i < count; i += kBytes) {
    store(bytes + i, unweave(pack(chunk(i), chunk(i + kChunk))) ^ INT8_MIN);
  }
}

template <typename Scales>
void byte_factors(const Scales format, const char* scales, int64_t count, float* factors) {
  for (int64_t i = 0; i < count; i += kChunk) {
    const U16 codes = weave(zero_extend(load<HalfBytes>(scales + i)));
    store_pair(factors + i, {format.factor((I32)zip_low<int16_t>(codes, U16{})),
                             format.factor((I32)zip_high<int16_t>(codes, U16{}))});
  }
}

inline void scale_factors(const Scaling& scaling, const char* scales, int64_t count,
                          float* factors) {
  if (scaling.scale_type == ScaleType::kE8M0)
    return byte_factors(MxScales(scaling), scales, count, factors);
  if (scaling.scale_type == ScaleType::kE4M3) {
    return byte_factors(Nvfp4Scales(scaling), scales, count, factors);
  }
  for (int64_t i = 0; i < count; i += kFloats) {
    store(factors + i, load<F32>(scales + i * sizeof(float)));
  }
}

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_SCALES_H_
