"""Safetensors files and their folders: finding, reading, writing and publishing them."""
