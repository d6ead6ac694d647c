"""Compiles a TileLang program to a TVM FFI function, for the CPU or for CUDA."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from ferrule.core.extras import require
from ferrule.sources.cpp import toolchain
from ferrule.sources.cpp.compile_cache import build

# The generated code reads floats through integer pointers, and expects integers to wrap.
_FLAGS: Final = ("-fno-strict-aliasing", "-fwrapv", "-w")
# The host code is C, which passes a void* as any pointer, and the device code is C++.
_BRIDGE: Final = """
template <typename... Parameters, typename... Arguments>
static int call_with_casts(int (*kernel)(Parameters...), Arguments... arguments) {
  return kernel((Parameters)arguments...);
}
"""


def _module(name: str) -> Any:
    return require(name, extra="tilelang")


def cpu_function(program: Any, pass_configs: Mapping[str, Any]) -> Any:
    """TileLang's wheel has no LLVM, so its two C generators are run and g++ does the rest."""
    tilelang, engine = _module("tilelang"), _module("tilelang.engine.lower")
    tvm = tilelang.tvm
    context = _module("tilelang.backend.module").create_backend_context("c", "c", "auto")
    # The C generator's vector types lack comparisons, casts and functions; g++ vectorizes instead.
    config = {"tirx.disable_vectorize": True, **pass_configs}
    with context.target, tvm.transform.PassContext(opt_level=3, config=config):
        host, device, *_ = engine.lower_to_host_device_ir(program, context)
        # The device generator has no bfloat16 type; lowering has left only loads and stores of it.
        device = tvm.tirx.transform.BF16StorageLegalize()(device)
        device_source = engine.device_codegen_without_compile(device, context).inspect_source()
        host_source = engine.host_codegen(_call_by_name(tvm, host), context).inspect_source()
    flags = [*_FLAGS, f"-I{tilelang.env.TILELANG_TEMPLATE_PATH}"]
    flags += [f"-I{_module('tilelang.env').THIRD_PARTY_ROOT}/tvm/include"]
    flags += _module("tilelang.cpu.toolchain").get_compile_flags(
        context.target, pass_configs, execution_backend="cython"
    )
    for name in (variable.name_hint for variable in device.functions):
        host_source = host_source.replace(f"= {name}(", f"= call_with_casts({name}, ")
    text = f"{device_source}\n{_BRIDGE}\n{host_source}"
    library = build("tilelang.cc", text, *toolchain.cpp_command(flags))
    return _module("tvm_ffi").load_module(str(library))[str(program.attrs["global_symbol"])]


def _call_by_name(tvm: Any, host: Any) -> Any:
    """Makes the host call its kernels as C functions, since they are in another module."""
    tirx = tvm.tirx

    def rewrite(call: Any) -> Any:
        if not isinstance(call.op, tvm.ir.GlobalVar):
            return None
        return tirx.call_extern(call.dtype, call.op.name_hint, *call.args)

    def rewritten(function: Any) -> Any:
        body = tirx.stmt_functor.ir_transform(function.body, None, rewrite, ["tirx.Call"])
        return function.with_body(body)

    return tvm.IRModule({name: rewritten(function) for name, function in host.functions.items()})


def cuda_function(program: Any, pass_configs: Mapping[str, Any], capability: int) -> Any:
    """TileLang's own function, which launches on the TVM FFI stream that Ferrule sets."""
    tilelang = _module("tilelang")
    # From Hopper on, TileLang uses instructions that only the exact architecture has.
    architecture = f"sm_{capability}{'a' * (capability >= 90)}"
    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": architecture})
    compiled = tilelang.compile(
        program, target=target, execution_backend="tvm_ffi", pass_configs=dict(pass_configs)
    )
    module = compiled.adapter.get_exportable_executable()
    # It is a loaded module already when it comes from TileLang's cache.
    module = module.jit() if isinstance(module, tilelang.tvm.runtime.Executable) else module
    return module[str(program.attrs["global_symbol"])]
