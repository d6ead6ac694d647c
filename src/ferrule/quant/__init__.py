"""Recipes as data, scale layouts and `Quantized`. Its kernels are ordinary Ferrule kernels."""
