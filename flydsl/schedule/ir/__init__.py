"""Regions and kernels: scalar expressions over index spaces, and the buffers that they touch."""
