"""From an ATen graph to flydsl graphs, with PyTorch's operators between them."""
