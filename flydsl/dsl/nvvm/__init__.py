"""NVIDIA's own instructions, as atoms and as functions."""
