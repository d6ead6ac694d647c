// Fits Ferrule's calls to a generated function that has fixed ranks and its own argument order, and
// that would silently truncate a size or misread a pointer if it got one that it does not expect.

#include <ferrule/kernel.h>

#include <memory>
#include <vector>

namespace {

using ferrule::Arguments;
using ferrule::Status;

constexpr int kMaxParameters = 64;

struct Parameter {
  std::string name;
  int source;      // Its position in Ferrule's call.
  int kept_axes;   // The axes before these are folded into one. Negative: none are.
  int64_t lowest;  // The range of an integer, or of an array's sizes and strides.
  int64_t highest;
  int alignment;
  bool written;
};

struct Adapted {
  TVMFFIObjectHandle function = nullptr;
  std::vector<Parameter> parameters;

  ~Adapted() { TVMFFIObjectDecRef(function); }
};

struct Tensor {
  DLTensor view;
  int64_t shape[ferrule::kMaxRank + 1];
  int64_t strides[ferrule::kMaxRank + 1];
};

Status check_range(const Parameter& parameter, const char* what, int64_t value) {
  if (parameter.lowest <= value && value <= parameter.highest) return {};
  return FERRULE_ERROR(kOutOfRange, what, parameter.name, " is ", value,
                       ", but the program's integers hold ", parameter.lowest, " to ",
                       parameter.highest);
}

Status fit(const Parameter& parameter, const ferrule::Array& array, Tensor& tensor) {
  const bool fold = parameter.kept_axes >= 0;
  const int first_kept = fold ? array.rank() - parameter.kept_axes : 0;
  int rank = 0;
  if (fold) {
    tensor.shape[rank++] = 1;
    for (int axis = 0; axis < first_kept; ++axis) tensor.shape[0] *= array.dim(axis);
  }
  for (int axis = first_kept; axis < array.rank(); ++axis) tensor.shape[rank++] = array.dim(axis);
  // Frameworks give any stride to an axis of size 0 or 1, and generated code checks them all.
  int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = array.contiguous() ? dense : array.stride(axis);
    dense *= tensor.shape[axis];
    FERRULE_RETURN_IF_ERROR(check_range(parameter, "a size of ", tensor.shape[axis]));
    FERRULE_RETURN_IF_ERROR(check_range(parameter, "a stride of ", tensor.strides[axis]));
  }
  if (reinterpret_cast<uintptr_t>(array.data()) % parameter.alignment != 0) {
    return FERRULE_ERROR(kInvalidArgument, parameter.name, " must be aligned to ",
                         parameter.alignment, " bytes for this program; pass a copy");
  }
  tensor.view = {array.data(), array.device(), rank, array.dtype(),
                 tensor.shape, tensor.strides, 0};
  return {};
}

int run(void* self, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) noexcept {
  const auto& adapted = *static_cast<const Adapted*>(self);
  const Arguments arguments(values, count);
  TVMFFIAny passed[kMaxParameters];
  Tensor tensors[kMaxParameters];
  int size = 0;
  bool has_work = false;
  try {
    for (const Parameter& parameter : adapted.parameters) {
      TVMFFIAny& value = passed[size] = values[parameter.source];
      Status status;
      if (value.type_index == kTVMFFIInt) {
        status = check_range(parameter, "", value.v_int64);
      } else if (ferrule::detail::tensor_in(value)) {
        const auto array = arguments.get<ferrule::Array>(parameter.source);
        has_work |= parameter.written && array.size() > 0;
        status = fit(parameter, array, tensors[size]);
        value.type_index = kTVMFFIDLTensorPtr;
        value.v_ptr = &tensors[size].view;
      }
      if (!status.ok()) return status.raise();
      ++size;
    }
  } catch (const std::exception& exception) {
    TVMFFIErrorSetRaisedFromCStr("ferrule.INTERNAL", exception.what());
    return -1;
  }
  // CUDA refuses to launch an empty grid.
  return has_work ? TVMFFIFunctionCall(adapted.function, passed, size, result) : 0;
}

}  // namespace

// adapt(function, then the fields of each Parameter) -> function
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_adapt(void*, const TVMFFIAny* values, int32_t count,
                                                  TVMFFIAny* result) noexcept {
  constexpr int kFields = 7;
  const Arguments arguments(values, count);
  try {
    if (count < 1 || values[0].type_index != kTVMFFIFunction ||
        count > 1 + kFields * kMaxParameters) {
      return FERRULE_ERROR(kUnimplemented, "expected a function of at most ", kMaxParameters,
                           " parameters")
          .raise();
    }
    auto adapted = std::make_unique<Adapted>();
    TVMFFIObjectIncRef(adapted->function = values[0].v_obj);
    for (int at = 1; at < count; at += kFields) {
      adapted->parameters.push_back({arguments.get<std::string>(at), arguments.get<int>(at + 1),
                                     arguments.get<int>(at + 2), arguments.get<int64_t>(at + 3),
                                     arguments.get<int64_t>(at + 4), arguments.get<int>(at + 5),
                                     arguments.get<bool>(at + 6)});
    }
    const auto destroy = [](void* self) { delete static_cast<Adapted*>(self); };
    TVMFFIObjectHandle function = nullptr;
    if (TVMFFIFunctionCreate(adapted.release(), run, destroy, &function) != 0) return -1;
    result->type_index = kTVMFFIFunction;
    result->v_ptr = function;
    return 0;
  } catch (const std::exception& exception) {
    TVMFFIErrorSetRaisedFromCStr("ferrule.INTERNAL", exception.what());
    return -1;
  }
}
