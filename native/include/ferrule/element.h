// C++ element types, their DLPack types, and dispatch from one to the other.
#ifndef FERRULE_ELEMENT_H_
#define FERRULE_ELEMENT_H_

#include <ferrule/status.h>

#include <cstring>

#ifdef __CUDACC__
#define FERRULE_HOST_DEVICE __host__ __device__
#else
#define FERRULE_HOST_DEVICE
#endif

namespace ferrule {
namespace detail {

template <typename To, typename From>
FERRULE_HOST_DEVICE inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace detail

// The 16-bit floats store values; arithmetic happens in float. Narrowing rounds to nearest, ties
// to even. The conversions have no branches, so that loops over them vectorize.
struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  FERRULE_HOST_DEVICE bfloat16(float value) {
    const auto wide = detail::bit_cast<uint32_t>(value);
    const bool nan = (wide & 0x7FFFFFFF) > 0x7F800000;
    const uint32_t rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    bits = static_cast<uint16_t>((nan ? wide | 0x00400000 : rounded) >> 16);
  }
  FERRULE_HOST_DEVICE operator float() const {
    return detail::bit_cast<float>(uint32_t{bits} << 16);
  }
};

struct float16 {
  uint16_t bits;

  float16() = default;
  FERRULE_HOST_DEVICE float16(float value) {
    const auto wide = detail::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7FFFFFFF;
    const uint32_t normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // The last place of 0.5f is float16's smallest subnormal, so the addition does the rounding.
    const uint32_t subnormal =
        detail::bit_cast<uint32_t>(detail::bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
    const uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
    const uint32_t special = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    bits = static_cast<uint16_t>(((wide >> 16) & 0x8000) |
                                 (magnitude < (143u << 23) ? finite : special));
  }
  FERRULE_HOST_DEVICE operator float() const {
    const uint32_t magnitude = bits & 0x7FFFu;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
    // Made from an integer, because the caller's thread may treat subnormal floats as zero.
    const auto subnormal =
        detail::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
    return detail::bit_cast<float>(((bits & 0x8000u) << 16) |
                                   (magnitude < 0x400 ? subnormal : normal));
  }
};

// Specialize this to use a type of your own as an element.
template <typename T>
struct ElementTraits {
  static_assert(std::is_arithmetic_v<T>, "this type needs a ferrule::ElementTraits");
  static constexpr DLDataType dtype = {std::is_same_v<T, bool>       ? kDLBool
                                       : std::is_floating_point_v<T> ? kDLFloat
                                       : std::is_signed_v<T>         ? kDLInt
                                                                     : kDLUInt,
                                       sizeof(T) * 8, 1};
};
template <>
struct ElementTraits<bfloat16> {
  static constexpr DLDataType dtype = {kDLBfloat, 16, 1};
};
template <>
struct ElementTraits<float16> {
  static constexpr DLDataType dtype = {kDLFloat, 16, 1};
};

template <typename T>
constexpr DLDataType dtype_of() {
  using Traits = ElementTraits<std::remove_cv_t<T>>;
  return {Traits::dtype.code, Traits::dtype.bits, Traits::dtype.lanes};
}

template <typename T>
constexpr bool is(DLDataType dtype) {
  constexpr DLDataType own = dtype_of<T>();
  return dtype.code == own.code && dtype.bits == own.bits && dtype.lanes == own.lanes;
}

inline std::string dtype_name(DLDataType dtype) {
  if (dtype.code == kDLComplex) {  // TVM FFI has no name for these.
    const std::string name = detail::concat("complex", dtype.bits);
    return dtype.lanes == 1 ? name : detail::concat(name, 'x', dtype.lanes);
  }
  TVMFFIAny text{};
  if (dtype.code > kDLFloat4_e2m1fn || TVMFFIDataTypeToString(&dtype, &text) != 0) {
    return detail::concat("dtype(code=", dtype.code, ", bits=", dtype.bits, ", lanes=", dtype.lanes,
                          ")");
  }
  if (text.type_index == kTVMFFISmallStr) return {text.v_bytes, text.small_str_len};
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(text.v_obj);
  std::string name(bytes->data, bytes->size);
  TVMFFIObjectDecRef(text.v_obj);
  return name;
}

// Calls `body` with a zero of the listed type that `dtype` names, and returns its result:
//   dispatch<float, bfloat16>(x.dtype(), [&](auto zero) { using T = decltype(zero); ... });
// Throws an Exception for any other type.
template <typename First, typename... Others, typename Body>
auto dispatch(DLDataType dtype, Body&& body, Location where = Location::current()) {
  if (is<First>(dtype)) return body(First{});
  if constexpr (sizeof...(Others) > 0) {
    return dispatch<Others...>(dtype, body, where);
  } else {
    throw Exception({Code::kUnimplemented, "no case for dtype " + dtype_name(dtype), where});
  }
}

}  // namespace ferrule

#endif  // FERRULE_ELEMENT_H_
