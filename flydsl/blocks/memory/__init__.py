"""Masked loads and stores, and the extents that bound them."""
