// bfloat16 to codes and back in 16-bit lanes, for the factors with which that is exact.
#ifndef FERRULE_CPU_SIMD_FAST_PATHS_H_
#define FERRULE_CPU_SIMD_FAST_PATHS_H_

#include "lookup.h"
#include "rounding.h"
#include "steps.h"

namespace ferrule::cpu {
namespace {

#if defined(FERRULE_SHORTCUTS)

constexpr int32_t kMantissa = 0x7FFFFF;

// Calls `offsets_of(bits)` for each vector of factors, with ones past their end, and stores
// the 16-bit results: once each, or twice, so that a 32-bit load broadcasts them.
template <typename Body>
FERRULE_INLINE void store_offsets(const float* factors, int64_t count, bool twice,
                                  uint16_t* offsets, const Body& offsets_of) {
  for (int64_t i = 0; i < count; i += kFloats) {
    F32 factor = load<F32>(factors + i);
    if (__builtin_expect(count - i < kFloats, 0)) {
      factor = positions<1>() < static_cast<uint32_t>(count - i) ? factor : 1;
    }
    const I32 offset = offsets_of((I32)factor), both = offset | offset << 16;
    if (twice) {
      store(offsets + 2 * i, both);
    } else {
      store(offsets + i, unweave(pack(both >> 16, both >> 16)));
    }
  }
}

template <bool PerElement>
FERRULE_INLINE U16 offsets_at(const Factors& factors, int64_t row, int64_t i) {
  if constexpr (PerElement) return load<U16>(factors.offsets + row + i);
  return (U16)spread<uint32_t>(factors.offsets + 2 * row, factors.shift, i);
}

// Multiplying by a power of two only moves the exponent. The offset moves it so that binade 0 holds
// all that rounds to zero, and binade p + 2 is the format's first normal one. Each of those has its
// own shift, and the binades above go on counting in the bits over the significand.
template <bool PerElement>
class PowerEncoder {
 public:
  // This many binades above zero is far past any format. NaN always is, and the encoder fails.
  static constexpr int kBinades = 64;

  struct Started {
    I16 significands[2], reciprocals[2];
  };

  FERRULE_INLINE PowerEncoder(const Coding& coding, const Noise*)
      : bytes_(coding.element),
        factors_(coding.factors),
        first_normal_((U8)splat<U16>((coding.element.mantissa_bits + 2) << 8)),
        reciprocals_(table_of(0x804020100800)) {}

  FERRULE_INLINE Started start(const char* x, int64_t row, int64_t i) {
    Started started;
    FERRULE_UNROLL
    for (int k = 0; k < 2; ++k) {
      const U16 raw = load<U16>(x + k * kBytes);
      const U16 offsets = offsets_at<PerElement>(factors_, row * factors_.pitch, i + k * kChunk);
      // Doubling drops the sign, and leaves the exponent a byte of its own.
      const U16 moved = subtract_or_zero(raw + raw, offsets);
      const U8 binade = min((U8)moved, first_normal_);
      seen_ |= moved;
      started.significands[k] = (I16)(moved - (U16)binade);
      started.reciprocals[k] = (I16)((U16)lookup(reciprocals_, binade) >> 5);
    }
    return started;
  }

  FERRULE_INLINE I8 finish(const Started& started, const char* x) const {
    const auto rounded = [&](int16_t leading) FERRULE_INLINED {
      return pack(rounded_product(started.significands[0] + leading, started.reciprocals[0]),
                  rounded_product(started.significands[1] + leading, started.reciprocals[1]));
    };
    // Halves round up in one and down in the other. Where they differ, this keeps the even code.
    return bytes_.join(rounded(0x100) & (rounded(0xFF) | ~1), signs_of(x));
  }

  FERRULE_INLINE bool succeeded() const { return !any(seen_ >= splat<U16>(kBinades << 8)); }

 private:
  CodeBytes bytes_;
  Factors factors_;
  U8 first_normal_, reciprocals_;
  U16 seen_{};
};

// The same for E2M1, whose codes a table gives from the number of quarter binades above zero.
template <bool PerElement>
class NibbleEncoder {
 public:
  struct Started {
    U8 quarters;
  };

  FERRULE_INLINE NibbleEncoder(const Coding& coding, const Noise*) : factors_(coding.factors) {}

  FERRULE_INLINE Started start(const char* x, int64_t row, int64_t i) const {
    const auto quarters = [&](int k) FERRULE_INLINED {
      const U16 raw = load<U16>(x + k * kBytes);
      // Ties go up in the upper half of a binade and down in the lower. So everything loses a
      // little, and the upper half gets it back.
      const I8 doubled = (I8)(raw + raw), upper = (I8)(doubled < (I8)splat<U16>(0x8000));
      const U16 offsets = offsets_at<PerElement>(factors_, row * factors_.pitch, i + k * kChunk);
      return (I16)(subtract_or_zero((U16)(doubled - upper), offsets) >> 6);
    };
    return {(U8)pack(quarters(0), quarters(1))};
  }

  FERRULE_INLINE I8 finish(const Started& started, const char* x) {
    // From 7 quarters, or 0.75, the code is above 1.
    const auto above_one =
        (U8)zip_low<uint64_t>(splat<U64>(0x0201010100000000), splat<U64>(0x0605050404030302));
    seen_ |= started.quarters;
    const U8 index = min(started.quarters, splat<U8>(18)) - 3;
    const U8 magnitudes = lookup(above_one, index) + min(started.quarters, splat<U8>(1));
    return (I8)magnitudes | ((signs_of(x) < 0) & 8);
  }

  FERRULE_INLINE bool succeeded() const { return !any(seen_ & 0x40); }

 private:
  Factors factors_;
  U8 seen_{};
};

inline FastPath prepare_encoding(const Element& element, const float* multipliers, int64_t count,
                                 bool per_element, uint16_t* offsets, uint64_t*) {
  // Below this, subnormal inputs would not all round to zero. Above, Inf would look finite.
  constexpr int kLargestOffset = 255 - PowerEncoder<false>::kBinades;
  const int unit = 253 - element.bias - element.mantissa_bits;
  // For NibbleEncoder, the first quarter then starts just above 0.25.
  const int extra = sign_bit(element) == 8 ? 0xC1 : 0;
  U32 widest{};
  I32 mantissas{};
  store_offsets(multipliers, count, !per_element, offsets, [&](I32 bits) {
    const I32 offset = unit - (bits >> 23);
    widest = max(widest, (U32)offset);
    mantissas |= bits;
    return (offset << 8) + extra;
  });
  return any((widest > kLargestOffset) | (mantissas & kMantissa)) ? FastPath::kNone
                                                                  : FastPath::kPowers;
}

// A code is a significand and an exponent, once subnormal ones are normalized. While the product is
// normal, it rounds alike at every exponent: so each factor has a table of what the few
// significands add to its own bits, and an offset that turns the code's exponent into the
// product's.
template <bool PerElement, bool Tables>
class TableDecoder {
 public:
  // Exponents start here or higher, with 0 set aside for zero. A result that stays as high has met
  // a factor with no offset, and the decoder fails.
  static constexpr int kHighExponent = 0xC0;

  // The exponent of the format's 1.
  static FERRULE_INLINE int unit(const Element& element) {
    return high_bits(element.mantissa_bits) + element.bias + element.mantissa_bits - 1;
  }

  struct Started {
    U8 exponents, mantissas, signs;
  };

  FERRULE_INLINE explicit TableDecoder(const Coding& coding)
      : factors_(coding.factors),
        precision_(coding.element.mantissa_bits),
        largest_(largest_code(coding.element)),
        magnitude_(splat<U8>(sign_bit(coding.element) - 1)),
        mantissa_(splat<U8>((1 << precision_) - 1)),
        high_bits_(splat<U8>(high_bits(precision_))),
        normalize_(normalizing_table(precision_)),
        linear_(table_of(0x0706050403020100 << (8 - precision_))) {}

  FERRULE_INLINE Started start(U8 codes, int64_t row, int64_t i) {
    const U8 woven = weave(codes), magnitudes = woven & magnitude_;
    largest_seen_ = max(largest_seen_, magnitudes);
    const U8 normal = magnitudes + lookup(normalize_, min(magnitudes, splat<U8>(8)));
    const U8 exponents = unless_zero((U8)((U16)normal >> precision_) | high_bits_, magnitudes);
    const U8 signs = (U8)(woven != magnitudes) & 0x80;
    if constexpr (!Tables) return {exponents, lookup(linear_, normal & mantissa_), signs};
    // Each half of a lane has the table of its own chunk.
    const uint64_t* const tables = factors_.tables + row * factors_.pitch;
    const U64 table = zip_low<uint64_t>(spread<uint64_t>(tables, factors_.shift, i),
                                        spread<uint64_t>(tables, factors_.shift, i + kChunk));
    const U8 halves = zip_low<uint64_t>(U8{}, splat<U8>(8));
    return {exponents, lookup((U8)table, (normal & mantissa_) | halves), signs};
  }

  FERRULE_INLINE void finish(const Started& started, int64_t row, int64_t i, char* y) {
    const auto put = [&](U8 fields, U8 signs, int k) FERRULE_INLINED {
      const U16 offsets = offsets_at<PerElement>(factors_, row * factors_.pitch, i + k * kChunk);
      const U16 magnitudes = subtract_or_zero((U16)fields >> 1, offsets);
      highest_seen_ = max(highest_seen_, magnitudes);
      store(y + k * kBytes, magnitudes | (U16)signs);
    };
    const auto [exponents, mantissas, signs] = started;
    put(zip_low<uint8_t>(mantissas, exponents), zip_low<uint8_t>(U8{}, signs), 0);
    put(zip_high<uint8_t>(mantissas, exponents), zip_high<uint8_t>(U8{}, signs), 1);
  }

  FERRULE_INLINE bool succeeded() const {
    return !any(largest_seen_ > largest_) && !any(highest_seen_ >= splat<U16>(kHighExponent << 7));
  }

 private:
  // They cover what a 16-bit shift brings in from the next byte.
  static FERRULE_INLINE int high_bits(int precision) {
    return kHighExponent | (0xFF00 >> precision & 0xFF);
  }

  // Added to a code, entry min(code, 8) gives it p - 1 more binades, in which no code is subnormal.
  static FERRULE_INLINE U8 normalizing_table(int precision) {
    const auto entries = [](int p) {
      uint64_t table = 0;
      for (int code = 1; code < 8; ++code) {
        const int binade = (code >= 2) + (code >= 4);
        const int subnormal = (binade << p) + ((code - (1 << binade)) << p >> binade);
        table |= uint64_t((code < 1 << p ? subnormal - code : (p - 1) << p) & 0xFF) << 8 * code;
      }
      return table;
    };
    constexpr uint64_t kTables[] = {entries(1), entries(2), entries(3)};
    return (U8)zip_low<uint64_t>(splat<U64>(kTables[precision - 1]),
                                 splat<U64>((precision - 1) << precision));
  }

  Factors factors_;
  int precision_;
  uint8_t largest_;
  U8 magnitude_, mantissa_, high_bits_, normalize_, linear_;
  U8 largest_seen_{};
  U16 highest_seen_{};
};

inline FastPath prepare_decoding(const Element& element, const float* factors, int64_t count,
                                 bool per_element, uint16_t* offsets, uint64_t* tables) {
  const int32_t unit = TableDecoder<false, false>::unit(element) << 7;
  const int significands = 1 << element.mantissa_bits;
  const float spacing = power_of_two(-element.mantissa_bits);
  U32 highest{};
  I32 mantissas{};
  const auto is_moderate = [](I32 bits) { return (bits >= 27 << 23) & (bits < 170 << 23); };
  store_offsets(factors, count, !per_element, offsets, [&](I32 bits) {
    const I32 moderate = is_moderate(bits);
    highest = max(highest, (U32)bits);
    mantissas |= bits & moderate;
    // A factor of 0 takes everything away.
    return (moderate & (unit - round_to_bfloat16((F32)bits))) | ((bits == 0) & 0xFFFF);
  });
  if (any(highest >= kInfinity)) return FastPath::kNone;
  if (!any(mantissas & kMantissa)) return FastPath::kPowers;
  if (per_element) return FastPath::kNone;

  for (int64_t i = 0; i < count; i += kFloats) {
    const I32 bits = weave(load<I32>(factors + i));
    const F32 factor = is_moderate(bits) ? (F32)bits : 1;
    const I32 first = round_to_bfloat16(factor);
    const auto entry = [&](int k) FERRULE_INLINED {
      return (round_to_bfloat16(factor * (1 + k * spacing)) - first) << (k % 4 * 8 + 1);
    };
    const auto four = [&](int k) FERRULE_INLINED {
      return entry(k) | entry(k + 1) | entry(k + 2) | entry(k + 3);
    };
    // E2M1 has small blocks, and only one significand besides 1.
    const I32 low = significands == 2 ? entry(1) : four(0),
              high = significands > 4 ? four(4) : I32{};
    store(tables + i, zip_low<int32_t>(low, high));
    store(tables + i + kFloats / 2, zip_high<int32_t>(low, high));
  }
  return FastPath::kTables;
}

#else

inline FastPath prepare_encoding(const Element&, const float*, int64_t, bool, uint16_t*,
                                 uint64_t*) {
  return FastPath::kNone;
}
constexpr auto prepare_decoding = prepare_encoding;

#endif

}  // namespace
}  // namespace ferrule::cpu

#endif  // FERRULE_CPU_SIMD_FAST_PATHS_H_
