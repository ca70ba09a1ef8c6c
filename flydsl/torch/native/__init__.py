"""`@fg.jit` functions as PyTorch operators."""
