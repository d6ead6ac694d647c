"""Dtypes, devices, errors, memory, the native libraries and the table of frameworks."""
