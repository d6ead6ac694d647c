// Reads the arguments of a TVM FFI call as C++ values.
#ifndef FERRULE_ARGUMENTS_H_
#define FERRULE_ARGUMENTS_H_

#include <ferrule/array.h>

#include <optional>

namespace ferrule {
namespace detail {

template <typename T>
struct IsOptional : std::false_type {};
template <typename T>
struct IsOptional<std::optional<T>> : std::true_type {};

inline DLTensor* tensor_in(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<DLTensor*>(value.v_ptr);
  return nullptr;
}

}  // namespace detail

// A call's arguments in declared order, then its outputs. A function whose only parameter is an
// Arguments takes any number of them, and so can serve several signatures.
class Arguments {
 public:
  Arguments(const TVMFFIAny* values, int size) : values_(values), size_(size) {}

  int size() const { return size_; }

  // T is Array, View<E>, an integer, float, double, bool, std::string_view, std::string,
  // DLDataType, DLTensor*, or std::optional of one of them. Throws an Exception if the argument is
  // something else.
  template <typename T>
  T get(int index, Location where = Location::current()) const {
    if (index < 0 || index >= size_) refuse(index, "is missing", where);
    const TVMFFIAny& value = values_[index];
    const int32_t type = value.type_index;
    if constexpr (detail::IsOptional<T>::value) {
      if (type == kTVMFFINone) return std::nullopt;
      return get<typename T::value_type>(index, where);
    } else if constexpr (std::is_same_v<T, DLTensor*> || std::is_same_v<T, const DLTensor*>) {
      DLTensor* tensor = detail::tensor_in(value);
      if (!tensor) refuse(index, "must be an array", where);
      return tensor;
    } else if constexpr (std::is_same_v<T, Array>) {
      return Array(*get<DLTensor*>(index, where));
    } else if constexpr (std::is_base_of_v<Array, T>) {
      return get<Array>(index, where).template view<typename T::Element>(where);
    } else if constexpr (std::is_integral_v<T>) {
      if (type != kTVMFFIInt && type != kTVMFFIBool) refuse(index, "must be an integer", where);
      const auto narrow = static_cast<T>(value.v_int64);
      if (static_cast<int64_t>(narrow) != value.v_int64 ||
          (std::is_unsigned_v<T> && value.v_int64 < 0)) {
        refuse(index, "must fit its parameter's type", where);
      }
      return narrow;
    } else if constexpr (std::is_floating_point_v<T>) {
      if (type == kTVMFFIInt) return static_cast<T>(value.v_int64);
      if (type != kTVMFFIFloat) refuse(index, "must be a float", where);
      return static_cast<T>(value.v_float64);
    } else if constexpr (std::is_same_v<T, DLDataType>) {
      if (type != kTVMFFIDataType) refuse(index, "must be a dtype", where);
      return value.v_dtype;
    } else {
      static_assert(std::is_same_v<T, std::string_view> || std::is_same_v<T, std::string>,
                    "a kernel cannot take a parameter of this type");
      if (type == kTVMFFIRawStr) return T(value.v_c_str);
      if (type == kTVMFFISmallStr) return T(value.v_bytes, value.small_str_len);
      if (type != kTVMFFIStr) refuse(index, "must be a string", where);
      const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
      return T(bytes->data, bytes->size);
    }
  }

  // Whether any array is on a device of this type.
  bool on(DLDeviceType device_type) const {
    for (int index = 0; index < size_; ++index) {
      const DLTensor* tensor = detail::tensor_in(values_[index]);
      if (tensor && tensor->device.device_type == device_type) return true;
    }
    return false;
  }

 private:
  [[noreturn]] static void refuse(int index, const char* problem, Location where) {
    throw Exception({Code::kInvalidArgument,
                     detail::concat("argument ", index, " of the C++ function ", problem), where});
  }

  const TVMFFIAny* values_;
  int size_;
};

}  // namespace ferrule

#endif  // FERRULE_ARGUMENTS_H_
