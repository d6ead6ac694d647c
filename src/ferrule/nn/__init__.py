"""PyTorch modules over quantized weights. They know nothing of transformers."""
