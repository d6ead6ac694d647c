"""Kernels, their registry, and one module for each source of implementations."""
