"""Loads checkpoints with vLLM's own code on a CPU, and measures the weights that it then holds.

Run it with a Python that has vLLM. Each line of input is a JSON list of two folders, a quantized
model and its original, and gets one line of JSON in reply. The config parser, the model classes,
the weight loaders and the linear layers' step after loading are vLLM's. The choice of kernels is
stubbed, and no forward pass runs.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
import tempfile
import traceback
from unittest import mock

SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CACHE_ROOT": SCRATCH.name,
    "VLLM_LOGGING_LEVEL": "ERROR",
    # Nothing may leave the machine.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
# torchvision's wheel registers operators that a CPU build of torch lacks.
sys.modules["torchvision._meta_registrations"] = mock.Mock()

import torch  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.kernels import linear as kernels  # noqa: E402
from vllm.model_executor.layers.linear import LinearBase  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402

EXECUTOR = "vllm.model_executor"
FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
STATIC_SCALES = (
    *("_k_scale", "_v_scale"),
    *(f"{stem}input{kind}_scale" for stem in ("", "w13_", "w2_") for kind in ("", "_global")),
)


def stub_the_gpu():
    """Everything here would ask for a device, or repack weights for one."""
    stubs = {
        function: lambda *_, **__: mock.MagicMock(input_quant_key=lambda: None)
        for name, function in vars(kernels).items()
        if name.startswith("init_") and name.endswith("_kernel")
    }
    for name in ("unquantized", "fp8", "mxfp8", "mxfp4", "nvfp4"):
        oracle = importlib.import_module(f"{EXECUTOR}.layers.fused_moe.oracle.{name}")
        kinds = next(kind for key, kind in vars(oracle).items() if key.endswith("MoeBackend"))
        backend = kinds["MARLIN" if "MARLIN" in kinds.__members__ else "TRITON"]
        choose = getattr(oracle, f"select_{name}_moe_backend")
        stubs[choose] = mock.Mock(return_value=(backend, mock.MagicMock()))
    by_identity = {id(function): stub for function, stub in stubs.items()}
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.")]:
        names = vars(module)
        names |= {k: by_identity[id(v)] for k, v in names.items() if id(v) in by_identity}

    def is_hopper_enough(capability, error=True, match_exact=False):
        return capability == 90 or (capability < 90 and not match_exact)

    def to_fp8(values, scale, *_, **__):
        return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    loader = f"{EXECUTOR}.model_loader.base_loader"
    config = f"{EXECUTOR}.layers.quantization.compressed_tensors.compressed_tensors"
    attention = "vllm.v1.attention.backends.cpu_attn"
    for target, stub in {
        f"{loader}.process_weights_after_loading": mock.Mock(),
        f"{loader}.log_layer_backends": mock.Mock(),
        f"{loader}.gc": mock.Mock(),
        f"{config}.CompressedTensorsConfig._check_scheme_supported": staticmethod(is_hopper_enough),
        f"{EXECUTOR}.models.registry._run_in_subprocess": lambda work: work(),
        f"{attention}.CPUAttentionBackend.supports_kv_cache_dtype": lambda _: True,
        f"{attention}._get_attn_isa": lambda *_, **__: "vec",
        "vllm._custom_ops.scaled_fp8_quant": to_fp8,
        "torch.accelerator.empty_cache": lambda: None,
    }.items():
        mock.patch(target, stub).start()
    mock.patch.object(type(current_platform), "check_and_update_config").start()


@contextlib.contextmanager
def loaded(folder):
    config = EngineArgs(
        model=folder,
        dtype="bfloat16",
        max_model_len=64,
        enforce_eager=True,
        skip_tokenizer_init=True,
        language_model_only=True,
        use_tqdm_on_load=False,
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = f"file://{SCRATCH.name}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(1, 1)
        yield get_model(vllm_config=config)


@functools.lru_cache(maxsize=1)
def original_weights(folder):
    with loaded(folder) as model:
        return {name: p.float() for name, p in model.named_parameters() if p.ndim >= 2}


def per_value(scale, shape, layer):
    """`scale`, repeated for each value of a weight of `shape`."""
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    *stack, rows, columns = shape
    if scale.ndim < len(shape):  # One number for each of the fused parts.
        scale = scale.reshape(*stack, -1, 1)
        heights = getattr(layer, "logical_widths", ())
        if len(heights) == scale.shape[-2]:
            return scale.repeat_interleave(torch.tensor(heights), -2)
    even = rows // scale.shape[-2], columns // scale.shape[-1]
    height, width = getattr(layer, "weight_block_size", None) or even
    return scale.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]


def held(layer, name):
    """The values of a layer's weight, and the bits of each."""
    parts = {key.removeprefix(name): p.data for key, p in layer.named_parameters(recurse=False)}
    codes = parts.get("_packed", parts.get(""))
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
        values, bits = FP4_MAGNITUDES[nibbles % 8] * (1 - 2 * (nibbles // 8)), 4
    else:
        values, bits = codes.float(), 8 * codes.element_size()
    for suffix, power in {"_scale": 1, "_scale_inv": 1, "_scale_2": 1, "_global_scale": -1}.items():
        if suffix in parts:
            values = values * per_value(parts[suffix], values.shape, layer) ** power
    return values, bits


def has_unlike_scales(layer, name):
    """Whether fused parts differ in a scale of which vLLM's kernels keep only one."""
    scheme = type(getattr(layer, "scheme", None) or getattr(layer, "quant_method", None))
    suffixes = ["_global_scale", "_scale_2", *(["_scale"] if "W8A8Fp8" in scheme.__name__ else [])]
    scales = [getattr(layer, name + suffix, None) for suffix in suffixes]
    part_axis = {"weight": 0, "w13_weight": 1}.get(name)
    return any(
        scale is not None and scale.ndim - 1 == part_axis and bool((scale != scale[..., :1]).any())
        for scale in scales
    )


def measure(quantized, original):
    expected, weights = original_weights(original), {}
    with loaded(quantized) as model:
        for path, wanted in expected.items():
            module, _, name = path.rpartition(".")
            layer = model.get_submodule(module)
            values, bits = held(layer, name)
            # vLLM pads some experts.
            values = values[tuple(map(slice, wanted.shape))]
            errors = (values - wanted).norm(dim=(-2, -1)) / wanted.norm(dim=(-2, -1))
            error = 0.0 if torch.equal(values, wanted) else float(errors.max())
            weights[path] = {"bits": bits, "error": error, "split": has_unlike_scales(layer, name)}
        for layer in model.modules():
            is_linear = isinstance(layer, LinearBase)
            is_quantized = is_linear and next(layer.parameters()).element_size() == 1
            if is_quantized or hasattr(layer, "k_scale"):
                layer.quant_method.process_weights_after_loading(layer)
        scales = {
            f"{path}.{name}": getattr(layer, name).flatten().tolist()
            for path, layer in model.named_modules()
            for name in STATIC_SCALES
            if isinstance(getattr(layer, name, None), torch.Tensor)
        }
    return {"weights": weights, "scales": scales}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    stub_the_gpu()
    # torch.empty now gives NaN, so that a parameter which nothing loads cannot pass.
    torch.use_deterministic_algorithms(True)
    for line in sys.stdin:
        try:
            reply = measure(*json.loads(line))
        except Exception:
            reply = {"crash": traceback.format_exc(-3)}
        print("reply:", json.dumps(reply), file=replies, flush=True)
