#include "xla.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>
#include <string_view>
#include <vector>

#include "../cpu/runtime/float_mode.h"
#include "invoke.h"
#include "memory.h"
#include "python.h"

namespace ferrule::call {

ErrorTable& error_table = *new ErrorTable;

namespace {

XLA_FFI_Error* make_error(const XLA_FFI_Api* api, int code, const char* message) {
  // XLA has no code for IREE's DEFERRED and INCOMPATIBLE.
  const auto known = code <= XLA_FFI_Error_Code_UNAUTHENTICATED
                         ? static_cast<XLA_FFI_Error_Code>(code)
                         : XLA_FFI_Error_Code_UNKNOWN;
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, known};
  return api->XLA_FFI_Error_Create(&args);
}

// Takes the pending Python exception.
Failure describe_exception() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  const Ref held[] = {Ref(type), Ref(value), Ref(traceback)};
  const Ref described(PyObject_CallFunctionObjArgs(error_table.describe, value, nullptr));
  const char* kind;
  PyObject* text;
  if (described && PyArg_ParseTuple(described.get(), "sU", &kind, &text)) {
    // A message may hold surrogates, such as those of a file's name.
    if (const Ref bytes{PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace")}) {
      return {kind, std::string(PyBytes_AsString(bytes.get()), PyBytes_Size(bytes.get())), ""};
    }
  }
  PyErr_Clear();
  return {"RuntimeError", "a Python exception that cannot be shown", ""};
}

// XLA takes a C string, and JAX raises a UnicodeDecodeError in its place unless it is UTF-8.
std::string readable(std::string message) {
  std::replace(message.begin(), message.end(), '\0', ' ');
  if (std::all_of(message.begin(), message.end(), isascii)) return message;
  const Gil gil;
  if (!gil) return "Python is exiting";
  const Ref text(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace"));
  const char* valid = text ? PyUnicode_AsUTF8AndSize(text.get(), nullptr) : nullptr;
  PyErr_Clear();
  return valid != nullptr ? valid : "a message that cannot be shown";
}

class XlaCall {
 public:
  XlaCall(XLA_FFI_CallFrame& call, DLDeviceType platform) : call_(call), device_{platform, 0} {}

  XLA_FFI_Error* run() {
    frame_.stream = nullptr;
    if (device_.device_type != kDLCPU) {
      if (XLA_FFI_Error* error = read_context()) return error;
    }
    if (read_attributes() && read_arguments() && read_results() && invoke()) return nullptr;
    const auto found =
        error_table.code_of_kind.find(failure_.kind.substr(0, failure_.kind.find(':')));
    const bool after_launch = failure_.message.rfind("CUDA error: ", 0) == 0;
    const bool known = found != error_table.code_of_kind.end() && !after_launch;
    std::string message = failure_.message;
    if (plan_ != nullptr) message += " (in " + plan_->name + ")";
    if (!failure_.backtrace.empty()) message += "\n" + failure_.backtrace;
    return make_error(call_.api, known ? found->second : XLA_FFI_Error_Code_INTERNAL,
                      readable(std::move(message)).c_str());
  }

 private:
  bool fail(const char* kind, std::string message) {
    failure_ = {kind, std::move(message), ""};
    return false;
  }
  bool misfit() {
    return fail("ferrule.INVALID_ARGUMENT",
                "the custom call does not fit the kernel's signature; was the program compiled "
                "for another declaration?");
  }

  XLA_FFI_Error* read_context() {
    XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, call_.ctx,
                                   nullptr};
    if (XLA_FFI_Error* error = call_.api->XLA_FFI_Stream_Get(&stream)) return error;
    XLA_FFI_DeviceOrdinal_Get_Args ordinal{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                           call_.ctx, 0};
    if (XLA_FFI_Error* error = call_.api->XLA_FFI_DeviceOrdinal_Get(&ordinal)) return error;
    frame_.stream = stream.stream;
    device_.device_id = ordinal.device_ordinal;
    return nullptr;
  }

  // XLA sorts attributes by name.
  bool read_attributes() {
    const XLA_FFI_Attrs& attrs = call_.attrs;
    if (attrs.size != 3 || attrs.types[0] != XLA_FFI_AttrType_STRING ||
        attrs.types[1] != XLA_FFI_AttrType_STRING || attrs.types[2] != XLA_FFI_AttrType_ARRAY) {
      return misfit();
    }
    const auto& name = *static_cast<XLA_FFI_ByteSpan*>(attrs.attrs[0]);
    const auto& text = *static_cast<XLA_FFI_ByteSpan*>(attrs.attrs[1]);
    const auto& values = *static_cast<XLA_FFI_Array*>(attrs.attrs[2]);
    plan_ = find_plan(name.ptr, name.len);
    if (plan_ == nullptr) {
      return fail("ferrule.NOT_FOUND", "the kernel " + std::string(name.ptr, name.len) +
                                           " is not declared in this process");
    }
    text_ = {text.ptr, text.len};
    values_ = static_cast<const int64_t*>(values.data);
    operand_count_ = call_.args.size;
    if (values.dtype != XLA_FFI_DataType_S64) return misfit();
    if (values.size == static_cast<size_t>(plan_->input_count)) return true;
    return (values.size == 0 && take_values_from_operand()) || misfit();
  }

  bool take_values_from_operand() {
    if (device_.device_type != kDLCPU || operand_count_ == 0) return false;
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(call_.args.args[--operand_count_]);
    values_ = static_cast<const int64_t*>(buffer.data);
    return buffer.dtype == XLA_FFI_DataType_U32 && buffer.rank == 1 &&
           buffer.dims[0] == 2 * plan_->input_count;
  }

  bool read_buffer(void* pointer, const Parameter& parameter, Value& value) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(pointer);
    const int xla = buffer.dtype;
    value.dtype = find_dtype([=](const DTypeRow& row) { return row.xla == xla && xla != 0; });
    if (value.dtype < 0) {
      const std::string type =
          xla == XLA_FFI_DataType_TOKEN ? "TOKEN" : "number " + std::to_string(xla);
      return fail("ferrule.UNIMPLEMENTED",
                  parameter.name + " has the unsupported XLA type " + type);
    }
    if (buffer.rank > kMaxRank) return misfit();
    value.present = true;
    value.shape.rank = static_cast<int>(buffer.rank);
    std::copy_n(buffer.dims, buffer.rank, value.shape.sizes);
    value.data = buffer.data;
    value.device = device_;
    value.owner = nullptr;
    return true;
  }

  bool read_scalar(const Parameter& parameter, int64_t number, Value& value) {
    const Kind kind = parameter.kind;
    value.scalar = {};
    value.present = true;
    if (parameter.optional) {
      if (text_.empty()) return false;
      value.present = text_.front() == '1';
      text_.remove_prefix(1);
      if (!value.present) return true;
    }
    if (kind != Kind::kStr && kind != Kind::kDType && kind != Kind::kTuple) {
      value.scalar.type_index = kind == Kind::kInt     ? kTVMFFIInt
                                : kind == Kind::kFloat ? kTVMFFIFloat
                                                       : kTVMFFIBool;
      value.scalar.v_int64 = number;
      return true;
    }
    if (static_cast<uint64_t>(number) > text_.size()) return false;
    const std::string_view text = text_.substr(0, number);
    text_.remove_prefix(number);
    if (kind == Kind::kTuple) return read_tuple(parameter, text, value);
    if (kind == Kind::kDType) {
      const int row = find_dtype([=](const DTypeRow& row) { return row.name == text; });
      if (row >= 0) value.set_dtype_scalar(row);
      return row >= 0;
    }
    strings_.reserve(kMaxNames);  // So that the strings never move.
    value.scalar.type_index = kTVMFFIRawStr;
    value.scalar.v_c_str = strings_.emplace_back(text).c_str();
    return true;
  }

  bool read_tuple(const Parameter& parameter, std::string_view text, Value& value) {
    value.first = static_cast<int>(frame_.integers.size());
    value.count = 0;
    for (const char *next = text.data(), *end = next + text.size(); next != end; ++value.count) {
      const auto [comma, error] = std::from_chars(next, end, frame_.integers.emplace_back());
      if (error != std::errc{} || comma == end) return false;
      next = comma + 1;
    }
    return parameter.length < 0 || parameter.length == value.count;
  }

  bool read_arguments() {
    int64_t taken = 0;
    for (int i = 0; i < plan_->count(); ++i) frame_.values[i].present = false;
    for (int i = 0; i < plan_->input_count; ++i) {
      const Parameter& parameter = plan_->parameters[i];
      const int64_t number = values_[i];
      if (parameter.kind != Kind::kArray) {
        if (!read_scalar(parameter, number, frame_.values[i])) return misfit();
      } else if (number != 0 || !parameter.optional) {
        const bool has_length = number > 0 && number <= operand_count_ + 1;
        if (parameter.list >= 0 && !(has_length && frame_.set_length(*plan_, number - 1))) {
          return misfit();
        }
        const auto read = [&](Value& value) {
          return taken < operand_count_ ? read_buffer(call_.args.args[taken++], parameter, value)
                                        : misfit();
        };
        if (!frame_.each_array(*plan_, i, read)) return false;
        frame_.values[i].present = true;
      }
    }
    return taken == operand_count_ || misfit();
  }

  bool read_results() {
    // Only the check can tell which outputs have no buffer.
    if (plan_->has_optional_output && !check(*plan_, frame_)) return misfit();
    int64_t taken = 0;
    for (int i = 0; i < plan_->count(); ++i) {
      const Parameter& parameter = plan_->parameters[i];
      Value& whole = frame_.values[i];
      if (i < plan_->input_count ? !(parameter.mut && whole.present)
                                 : parameter.optional && whole.omitted) {
        continue;
      }
      const auto read = [&](Value& value) {
        if (taken == call_.rets.size) return misfit();
        void* buffer = call_.rets.rets[taken++];
        if (!parameter.mut) return read_buffer(buffer, parameter, value);
        // XLA copies a `mut` operand that is still needed; its own arrays must never be written.
        return static_cast<XLA_FFI_Buffer*>(buffer)->data == value.data ||
               fail("ferrule.INVALID_ARGUMENT", parameter.name + " is not aliased to its result");
      };
      if (!frame_.each_array(*plan_, i, read)) return false;
      whole.present = true;
    }
    if (taken != call_.rets.size || !check(*plan_, frame_)) return misfit();
    frame_.device = device_;
    for (int i = 0; i < plan_->count(); ++i) {
      if (!frame_.values[i].present) continue;
      frame_.each_array(*plan_, i, [&](Value& value) {
        const int64_t bytes = value.set_contiguous_strides();
        if (i >= plan_->input_count && device_.device_type == kDLCPU) {
          prefer_huge_pages(value.data, bytes);
        }
        return true;
      });
    }
    return true;
  }

  bool invoke() {
    // XLA flushes subnormals on its CPU threads. A kernel must compute as it does elsewhere.
    const cpu::FloatMode mode(cpu::FloatMode::kIeee);
    std::unique_lock lock(plans_mutex());
    SharedImplementation implementation = find_implementation(*plan_, frame_);
    lock.unlock();
    if (implementation == nullptr || implementation->function == nullptr) {
      const Gil gil;
      if (!gil) return fail("ferrule.CANCELLED", "Python is exiting");
      if (implementation == nullptr) implementation = resolve_implementation(*plan_, frame_);
      if (implementation == nullptr || (implementation->function == nullptr &&
                                        !invoke_python(*plan_, *implementation, frame_))) {
        failure_ = describe_exception();
        return false;
      }
    }
    return implementation->function == nullptr ||
           invoke_native(*plan_, *implementation, frame_, false, failure_);
  }

  XLA_FFI_CallFrame& call_;
  DLDevice device_;
  Plan* plan_ = nullptr;
  const int64_t* values_ = nullptr;
  int64_t operand_count_ = 0;  // Those that are arguments of the kernel.
  std::string_view text_;
  std::vector<std::string> strings_;
  Failure failure_;
  Frame frame_;
};

XLA_FFI_Error* handle(XLA_FFI_CallFrame* call, DLDeviceType platform) noexcept {
  if (call->extension_start != nullptr &&
      call->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(call->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    if (metadata.struct_size >= XLA_FFI_Metadata_STRUCT_SIZE) metadata.state_type_id = {0};
    return nullptr;
  }
  if (call->stage != XLA_FFI_ExecutionStage_EXECUTE) return nullptr;
  try {
    return XlaCall(*call, platform).run();
  } catch (const std::bad_alloc&) {
    return make_error(call->api, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED, "out of host memory");
  }
}

}  // namespace

XLA_FFI_Error* xla_cpu_handler(XLA_FFI_CallFrame* frame) noexcept { return handle(frame, kDLCPU); }
XLA_FFI_Error* xla_cuda_handler(XLA_FFI_CallFrame* frame) noexcept {
  return handle(frame, kDLCUDA);
}

}  // namespace ferrule::call
