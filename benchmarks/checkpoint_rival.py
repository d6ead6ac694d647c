"""llm-compressor's model-free quantizer as a command: SOURCE DESTINATION RECIPE.

The other checkpoint benchmarks run it with the Python of llm-compressor's own environment.
"""

import os
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: For each recipe, the preset with the same weights. Activations are left alone.
PRESETS = {
    "fp8": "FP8",
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "mxfp8": "MXFP8A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}


def command(python, source, destination, recipe):
    return [python, __file__, str(source), str(destination), recipe]


def main(source, destination, recipe):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from llmcompressor import model_free_ptq

    weights = preset_name_to_scheme(PRESETS[recipe], ["Linear"]).weights
    model_free_ptq(
        source,
        destination,
        scheme=QuantizationScheme(targets=["Linear"], weights=weights),
        ignore=["lm_head", "model.embed_tokens"],
        max_workers=len(os.sched_getaffinity(0)),
        device="cpu",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
