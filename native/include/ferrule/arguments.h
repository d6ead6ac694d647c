// Reads the arguments of a TVM FFI call as C++ values.
#ifndef FERRULE_ARGUMENTS_H_
#define FERRULE_ARGUMENTS_H_

#include <ferrule/array.h>

#include <array>
#include <optional>
#include <vector>

namespace ferrule {
namespace detail {

template <typename T>
struct IsOptional : std::false_type {};
template <typename T>
struct IsOptional<std::optional<T>> : std::true_type {};

template <typename T>
struct IsVector : std::false_type {};
template <typename T>
struct IsVector<std::vector<T>> : std::true_type {};

template <typename T>
struct IsStdArray : std::false_type {};
template <typename T, size_t N>
struct IsStdArray<std::array<T, N>> : std::true_type {};

inline TVMFFIAny integer(int64_t value) {
  TVMFFIAny any{};
  any.type_index = kTVMFFIInt;
  any.v_int64 = value;
  return any;
}

inline TVMFFIObjectHandle global_function(std::string_view name) {
  const TVMFFIByteArray bytes{name.data(), name.size()};
  TVMFFIObjectHandle function = nullptr;
  TVMFFIFunctionGetGlobal(&bytes, &function);
  return function;
}

// The items of TVM FFI's Shape or Array, which keeps them alive. Nothing for another type.
inline std::optional<std::vector<TVMFFIAny>> items_in(const TVMFFIAny& value) {
  std::vector<TVMFFIAny> items;
  if (value.type_index == kTVMFFIShape) {
    const TVMFFIShapeCell& shape = *TVMFFIShapeGetCellPtr(value.v_obj);
    for (size_t i = 0; i < shape.size; ++i) items.push_back(integer(shape.data[i]));
    return items;
  }
  if (value.type_index != kTVMFFIArray) return std::nullopt;
  // The C API does not say how an Array is laid out.
  static const TVMFFIObjectHandle size_of = global_function("ffi.ArraySize");
  static const TVMFFIObjectHandle item_of = global_function("ffi.ArrayGetItem");
  TVMFFIAny operands[] = {value, integer(0)}, size{};
  if (TVMFFIFunctionCall(size_of, operands, 1, &size) != 0) return std::nullopt;
  for (int64_t& i = operands[1].v_int64; i < size.v_int64; ++i) {
    TVMFFIAny& item = items.emplace_back();
    if (TVMFFIFunctionCall(item_of, operands, 2, &item) != 0) return std::nullopt;
    if (item.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(item.v_obj);
  }
  return items;
}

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
  // DLDataType or DLTensor*; a std::vector of one, for a list or a tuple; a std::array of integers;
  // or std::optional of any of these. Throws an Exception if the argument is something else.
  template <typename T>
  T get(int index, Location where = Location::current()) const {
    if (index < 0 || index >= size_) refuse(index, "is missing", where);
    return read<T>(values_[index], index, where);
  }

  // Whether the argument is None.
  bool absent(int index) const { return values_[index].type_index == kTVMFFINone; }

  // Whether any array is on a device of this type.
  bool on(DLDeviceType device_type) const {
    for (int index = 0; index < size_; ++index) {
      const DLTensor* tensor = detail::tensor_in(values_[index]);
      if (tensor && tensor->device.device_type == device_type) return true;
      const auto items = detail::items_in(values_[index]);
      if (items && !items->empty() && Arguments(items->data(), 1).on(device_type)) return true;
    }
    return false;
  }

 private:
  template <typename T>
  static T read(const TVMFFIAny& value, int index, Location where) {
    const int32_t type = value.type_index;
    if constexpr (detail::IsOptional<T>::value) {
      if (type == kTVMFFINone) return std::nullopt;
      return read<typename T::value_type>(value, index, where);
    } else if constexpr (detail::IsVector<T>::value) {
      const auto items = detail::items_in(value);
      if (!items) refuse(index, "must be a list or a tuple", where);
      T all;
      all.reserve(items->size());
      for (const TVMFFIAny& item : *items) {
        all.push_back(read<typename T::value_type>(item, index, where));
      }
      return all;
    } else if constexpr (detail::IsStdArray<T>::value) {
      const auto items = read<std::vector<typename T::value_type>>(value, index, where);
      T all{};
      if (items.size() != all.size()) refuse(index, "must have its parameter's length", where);
      for (size_t i = 0; i < all.size(); ++i) all[i] = items[i];
      return all;
    } else if constexpr (std::is_same_v<T, DLTensor*> || std::is_same_v<T, const DLTensor*>) {
      DLTensor* tensor = detail::tensor_in(value);
      if (!tensor) refuse(index, "must be an array", where);
      return tensor;
    } else if constexpr (std::is_same_v<T, Array>) {
      return Array(*read<DLTensor*>(value, index, where));
    } else if constexpr (std::is_base_of_v<Array, T>) {
      return read<Array>(value, index, where).template view<typename T::Element>(where);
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

  [[noreturn]] static void refuse(int index, const char* problem, Location where) {
    throw Exception({Code::kInvalidArgument,
                     detail::concat("argument ", index, " of the C++ function ", problem), where});
  }

  const TVMFFIAny* values_;
  int size_;
};

}  // namespace ferrule

#endif  // FERRULE_ARGUMENTS_H_
