"""Compiled IREE modules."""
