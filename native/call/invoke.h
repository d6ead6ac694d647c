// Chooses the implementation for a checked frame, and enters it.
#pragma once

#include <string>

#include "plan.h"

namespace ferrule::call {

inline constexpr char kFunctionCapsule[] = "ferrule.function";

// A failed call, in TVM FFI's terms.
struct Failure {
  std::string kind, message, backtrace;
};

// The implementation already chosen for this frame's device and types, or null. Needs the GIL or
// `plans_mutex()`.
SharedImplementation find_implementation(const Plan& plan, const Frame& frame) noexcept;

// Asks Python to choose. Null, with an exception set, if there is none.
SharedImplementation resolve_implementation(Plan& plan, const Frame& frame);

// Calls a TVM FFI function. With `has_gil`, releases it for the duration.
[[nodiscard]] bool invoke_native(const Plan& plan, const Implementation& implementation,
                                 const Frame& frame, bool has_gil, Failure& failure);

// Calls a Python callable on NumPy views. False with an exception set.
[[nodiscard]] bool invoke_python(const Plan& plan, const Implementation& implementation,
                                 const Frame& frame);

}  // namespace ferrule::call
