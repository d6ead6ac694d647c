"""TVM FFI's tensors, which are only exchanged."""
