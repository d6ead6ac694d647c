"""The language in which kernels are declared, and what follows from a declaration."""
