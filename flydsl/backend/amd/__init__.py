"""AMD GPUs: code objects, and the HIP runtime."""
