/* A library of ABI version 1, as it was on the day of that version's release.
 *
 * FROZEN: libraries like this exist, so every later Ferrule must load it as it stands. It includes
 * no header of Ferrule's or TVM FFI's on purpose. The macros only let tests damage it. */
#include <stddef.h>
#include <stdint.h>

#ifndef VERSION
#define VERSION 1
#endif
#ifndef STEP
#define STEP 1
#endif
#ifndef SYMBOL
#define SYMBOL "step"
#endif
#ifndef BACKEND
#define BACKEND "cpu"
#endif
#ifndef SIGNATURE
#define SIGNATURE "frozen::step(x: float32[..., n], times: int = 1) -> (y: float32[..., n])"
#endif
#ifndef LAST
#define LAST NULL
#endif

typedef struct {
  int32_t type_index, padding;
  union {
    int64_t integer;
    void* pointer;
  } value;
} Any;

typedef struct {
  char* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

typedef struct {
  const char* data;
  size_t size;
} Bytes;

typedef struct Info {
  const char *symbol, *backend, *signature;
  const struct Info* next;
} Info;

typedef void (*Body)(void* context, int64_t begin, int64_t end);
typedef void (*Pool)(int64_t count, int64_t grain, Body body, void* context);

int TVMFFIFunctionGetGlobal(const Bytes* name, void** function);
int TVMFFIFunctionCall(void* function, Any* arguments, int32_t count, Any* result);
int TVMFFIObjectDecRef(void* object);
void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

enum { OPAQUE_POINTER = 4, TENSOR_OBJECT = 70, OBJECT_HEADER_BYTES = 24 };

static const Tensor* tensor(const Any* any) {
  char* pointer = any->value.pointer;
  return (const Tensor*)(pointer + (any->type_index == TENSOR_OBJECT ? OBJECT_HEADER_BYTES : 0));
}

static void step_range(void* context, int64_t begin, int64_t end) {
  const Any* arguments = context;
  const Tensor *x = tensor(&arguments[0]), *y = tensor(&arguments[2]);
  for (int64_t i = begin; i < end; ++i) {
    ((float*)(y->data + y->byte_offset))[i] =
        ((float*)(x->data + x->byte_offset))[i] + STEP * arguments[1].value.integer;
  }
}

int __tvm_ffi_step(void* self, Any* arguments, int32_t count, Any* result) {
  const Bytes name = {"ferrule.parallel_for", 20};
  const Tensor* x = tensor(&arguments[0]);
  void* function = NULL;
  Any pool = {0};
  if (TVMFFIFunctionGetGlobal(&name, &function) == 0 && function != NULL) {
    TVMFFIFunctionCall(function, NULL, 0, &pool);
    TVMFFIObjectDecRef(function);
  }
  if (pool.type_index != OPAQUE_POINTER) {
    TVMFFIErrorSetRaisedFromCStr("ferrule.UNAVAILABLE", "no thread pool");
    return -1;
  }
  int64_t size = 1;
  for (int axis = 0; axis < x->rank; ++axis) size *= x->shape[axis];
  ((Pool)pool.value.pointer)(size, 16, step_range, arguments);
  return 0;
}

int __tvm_ffi_fail(void* self, Any* arguments, int32_t count, Any* result) {
  TVMFFIErrorSetRaisedFromCStr("ferrule.DATA_LOSS", "as planned");
  return -1;
}

static const Info fail = {"fail", "cpu", "frozen::fail() -> ()", LAST};
static const Info step = {SYMBOL, BACKEND, SIGNATURE, &fail};

uint32_t ferrule_abi_version(void) { return VERSION; }
const Info* ferrule_kernels(void) { return &step; }
