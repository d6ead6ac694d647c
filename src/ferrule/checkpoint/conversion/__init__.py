"""The jobs that write a checkpoint: `quantize`, `dequantize` and `convert`."""
