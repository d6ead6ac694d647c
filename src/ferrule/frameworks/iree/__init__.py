"""IREE's arrays, which are only exchanged."""
