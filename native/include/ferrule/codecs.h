// The codes and scales of ferrule.quantize, for a kernel that quantizes its own results.
//
//   float amax = 0;
//   for (float value : block) amax = ferrule::update_amax(amax, value);
//   const auto scale = ferrule::mx_scale<ferrule::E4M3>(amax);
//   for (int i = 0; i < 32; ++i) codes[i] = ferrule::E4M3::encode(block[i] * scale.multiplier);
//
// The bits are Transformer Engine's as long as the compiler keeps IEEE arithmetic: no -ffast-math.
#ifndef FERRULE_CODECS_H_
#define FERRULE_CODECS_H_

#include <ferrule/element.h>

namespace ferrule {
namespace detail {

inline constexpr uint32_t kInfinityBits = 0x7F800000, kNanBits = 0x7FC00000;
inline constexpr float kLargestFloat = 0x1.fffffep127f;

FERRULE_HOST_DEVICE inline uint32_t bits_of(float value) { return bit_cast<uint32_t>(value); }
FERRULE_HOST_DEVICE inline float float_of(uint32_t bits) { return bit_cast<float>(bits); }

// `kTop` is the code of the largest finite value.
template <int kExponentBits, int kMantissaBits, uint32_t kTop>
struct SmallFloat {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kMantissa = kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  // The exponent of kMax.
  static constexpr int kMaxExponent = static_cast<int>(kTop >> kMantissaBits) - kBias;
  static constexpr float kMax =
      (1 + static_cast<float>(kTop % (1 << kMantissaBits)) / (1 << kMantissaBits)) *
      (1 << kMaxExponent);

  // The nearest code, the even one on a tie. What is beyond kMax saturates. NaN stays NaN in FP8,
  // and becomes kMax in the others. It rounds with integers, so no product can be fused into it.
  FERRULE_HOST_DEVICE static uint8_t encode(float value) {
    constexpr uint32_t kSign = 1u << (kBits - 1), kLeastExponent = 128 - kBias;
    const uint32_t bits = bits_of(value), magnitude = bits & 0x7FFFFFFF;
    const uint32_t own = magnitude >> 23, exponent = own < kLeastExponent ? kLeastExponent : own;
    const uint32_t wanted = 23 - kMantissaBits + exponent - own, shift = wanted < 31 ? wanted : 31;
    const uint32_t significand = (magnitude & 0x7FFFFF) | 0x800000;
    const uint32_t steps =
        (significand + (1u << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
    const uint32_t code = ((exponent - kLeastExponent) << kMantissaBits) + steps;
    const uint32_t finite = (code < kTop ? code : kTop) | (bits >> 31 ? kSign : 0);
    return static_cast<uint8_t>(magnitude > kInfinityBits ? kSign - 1 : finite);
  }

  FERRULE_HOST_DEVICE static float decode(uint8_t code) {
    constexpr uint32_t kSign = 1u << (kBits - 1);
    const uint32_t magnitude = code & (kSign - 1);
    const bool is_infinity = kExponentBits == 5 && magnitude == kTop + 1;
    if (magnitude > kTop && !is_infinity) return float_of(kNanBits);
    const float value = is_infinity ? float_of(kInfinityBits)
                        : magnitude >> kMantissaBits
                            ? float_of((magnitude << (23 - kMantissaBits)) + ((127 - kBias) << 23))
                            : static_cast<float>(magnitude) / (1 << (kBias - 1 + kMantissaBits));
    return code & kSign ? -value : value;
  }
};

}  // namespace detail

// Each has encode(float), decode(uint8_t), kMax and kBits.
using E4M3 = detail::SmallFloat<4, 3, 0x7E>;
using E5M2 = detail::SmallFloat<5, 2, 0x7B>;
using E2M3 = detail::SmallFloat<2, 3, 0x1F>;
using E3M2 = detail::SmallFloat<3, 2, 0x1F>;
using E2M1 = detail::SmallFloat<2, 1, 0x7>;

// The scales of the MX formats: 2^(code - 127), and NaN for 255.
struct E8M0 {
  // The least power of two that is not below `value`, a magnitude, within the format's range.
  FERRULE_HOST_DEVICE static uint8_t encode(float value) {
    const uint32_t magnitude = detail::bits_of(value) & 0x7FFFFFFF;
    const uint32_t code = magnitude <= 0x400000 ? 0 : (magnitude + 0x7FFFFF) >> 23;
    return static_cast<uint8_t>(magnitude > detail::kInfinityBits ? 255 : code < 254 ? code : 254);
  }
  FERRULE_HOST_DEVICE static float decode(uint8_t code) {
    return detail::float_of(code == 255 ? detail::kNanBits : code == 0 ? 0x400000 : code << 23);
  }
};

// Two FP4 codes as arrays hold them, the first in the low nibble.
FERRULE_HOST_DEVICE inline uint8_t pack_fp4(uint8_t first, uint8_t second) {
  return static_cast<uint8_t>(first | second << 4);
}

// The largest magnitude so far. Start from 0. NaN is skipped.
FERRULE_HOST_DEVICE inline float update_amax(float amax, float value) {
  const float magnitude = detail::float_of(detail::bits_of(value) & 0x7FFFFFFF);
  return magnitude > amax ? magnitude : amax;
}

// A block's scale as it is stored, and what its values are multiplied by before they are encoded.
template <typename Stored>
struct Scale {
  Stored stored;
  float multiplier;
};

// As the `rule` of recipes.MX.
enum class MxRule { kUp, kFloor, kThreshold };

// For 32 values whose largest magnitude is `amax`. It is stored as E8M0.
template <typename Element, MxRule kRule = MxRule::kUp>
FERRULE_HOST_DEVICE Scale<uint8_t> mx_scale(float amax) {
  constexpr bool kIsE4M3 = std::is_same_v<Element, E4M3>;
  static_assert(kRule != MxRule::kThreshold || kIsE4M3 || Element::kBias == 1,
                "the threshold rule is for E4M3, E2M3 and E2M1");
  // Adding this takes a significand from the threshold on to the next exponent.
  constexpr uint32_t kCarry =
      kRule == MxRule::kThreshold ? 1u << (kIsE4M3 ? 21 : 22 - Element::kMantissa) : 0;
  const int floor =
      static_cast<int>((detail::bits_of(amax) + kCarry) >> 23) - Element::kMaxExponent;
  const uint8_t code = kRule == MxRule::kUp ? E8M0::encode(amax * (1 / Element::kMax))
                                            : static_cast<uint8_t>(floor > 0 ? floor : 0);
  return {code, E8M0::decode(static_cast<uint8_t>(254 - code))};
}

// That of recipes.Current and recipes.Blockwise, for float32 values.
template <typename Element>
FERRULE_HOST_DEVICE Scale<float> float_scale(float amax, bool pow2 = false, float epsilon = 0) {
  const float divisor = amax > epsilon ? amax : epsilon;
  const float ratio = divisor > 0 && divisor <= detail::kLargestFloat ? Element::kMax / divisor : 1;
  const uint32_t bits =
      detail::bits_of(ratio > detail::kLargestFloat ? detail::kLargestFloat : ratio);
  const float multiplier = detail::float_of(pow2 ? bits & detail::kInfinityBits : bits);
  return {1 / multiplier, multiplier};
}

// For 16 values of E2M1 in a tensor whose largest magnitude is `tensor_amax`. It is stored as E4M3.
FERRULE_HOST_DEVICE inline Scale<uint8_t> nvfp4_scale(float amax, float tensor_amax) {
  const bool is_usable = tensor_amax > 0 && tensor_amax <= detail::kLargestFloat;
  const float ratio = is_usable ? E2M1::kMax * E4M3::kMax / tensor_amax : 1;
  const float global = ratio > detail::kLargestFloat ? detail::kLargestFloat : ratio;
  const uint8_t code = E4M3::encode(amax * (global * (1 / E2M1::kMax)));
  const float multiplier = 1 / (E4M3::decode(code) * (1 / global));
  return {code, multiplier > detail::kLargestFloat ? detail::kLargestFloat : multiplier};
}

}  // namespace ferrule

#endif  // FERRULE_CODECS_H_
