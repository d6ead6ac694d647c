"""Formats, recipes, storage and `Quantized`, and the operations on them."""
