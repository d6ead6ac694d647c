"""C, C++ and CUDA source, compiled on first use."""
