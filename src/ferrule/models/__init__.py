"""Whole transformers models with packed weights. No other package imports transformers."""
