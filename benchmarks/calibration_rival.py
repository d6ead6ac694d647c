"""llm-compressor's calibration as a command: SOURCE DESTINATION SETTING [TOKENS.pt].

The other benchmarks run it with the Python of llm-compressor's own environment. The model is loaded
in float32, which is its fastest type on a CPU without bfloat16 instructions.
"""

import sys

#: For each setting: whether it is GPTQ, the preset, and the observer if not the preset's.
SETTINGS = {
    "nvfp4-gptq": (True, "NVFP4A16", None),
    "nvfp4-gptq-imatrix": (True, "NVFP4A16", "nvfp4_expanded_imatrix"),
    "nvfp4-mse": (False, "NVFP4A16", "nvfp4_expanded_mse"),
    "mxfp4-gptq": (True, "MXFP4A16", None),
    "w4a4-gptq": (True, "NVFP4", None),
}


def command(python, *arguments):
    return [python, __file__, *map(str, arguments)]


def main(source, destination, setting, tokens=None):
    import datasets
    import torch
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier

    is_gptq, preset, observer = SETTINGS[setting]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.observer = observer or scheme.weights.observer
    modifier = GPTQModifier if is_gptq else QuantizationModifier
    data = {}
    if is_gptq:
        windows = torch.load(tokens)
        columns = {"input_ids": windows, "attention_mask": torch.ones_like(windows)}
        data = {
            "dataset": datasets.Dataset.from_dict(columns),
            "num_calibration_samples": len(windows),
            "max_seq_length": windows.shape[1],
            "batch_size": 8,
        }
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    head = next(n for n, m in model.named_modules() if m is model.get_output_embeddings())
    oneshot(model=model, recipe=modifier(config_groups={"all": scheme}, ignore=[head]), **data)
    model.save_pretrained(destination, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
