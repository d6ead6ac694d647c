// DLPack still describes a whole torch tensor after its storage was freed or shrunk, as FSDP does.
#pragma once

#include "plan.h"

namespace ferrule::call {

// Whether the tensor that `value` describes has its memory. May leave an exception set if not.
[[nodiscard]] bool lies_in_storage(PyObject* tensor, const Value& value);

}  // namespace ferrule::call
