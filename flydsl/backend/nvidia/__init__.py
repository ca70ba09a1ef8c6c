"""NVIDIA GPUs: PTX, and the CUDA driver."""
