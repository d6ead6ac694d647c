"""The operations' kernels for CUDA devices, in modules named as in `quant.ops`."""
