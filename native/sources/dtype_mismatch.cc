// Global TVM FFI functions with which generated code reports a wrong dtype. They always fail.
// docs/kernel-sources.md has their arguments and messages.

#include <ferrule/kernel.h>

namespace {

using ferrule::Arguments;
using ferrule::detail::concat;

// Names the type in the three arguments from `first` on: code, bits, lanes.
std::string name_at(const Arguments& arguments, int first) {
  const DLDataType dtype{arguments.get<uint8_t>(first), arguments.get<uint8_t>(first + 1),
                         arguments.get<uint16_t>(first + 2)};
  return ferrule::dtype_name(dtype);
}

template <bool kNamed>
int fail(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny*) noexcept {
  constexpr int kFirst = kNamed ? 2 : 0;
  const Arguments arguments(values, count);
  try {
    const std::string subject =
        kNamed ? concat(arguments.get<std::string_view>(0), ": dtype of ",
                        arguments.get<std::string_view>(1), " is expected to be ")
               : "dtype mismatch: expected ";
    const std::string message =
        concat(subject, name_at(arguments, kFirst + 3), ", but got ", name_at(arguments, kFirst));
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", message.c_str());
  } catch (const std::exception& exception) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", exception.what());
  }
  return -1;
}

bool publish(std::string_view name, TVMFFISafeCallType body) {
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionCreate(nullptr, body, nullptr, &function) != 0) return false;
  const TVMFFIByteArray key{name.data(), name.size()};
  const int failed = TVMFFIFunctionSetGlobal(&key, function, /*allow_override=*/1);
  TVMFFIObjectDecRef(function);
  return !failed;
}

[[maybe_unused]] const bool kPublished =
    publish("ferrule.error.dtype_mismatch", fail<true>) &&
    publish("ferrule.error.dtype_mismatch_unnamed", fail<false>);

}  // namespace
