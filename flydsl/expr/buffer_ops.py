"""Loads and stores through a bare AMD buffer descriptor: the older spelling of buffer tensors."""

from flydsl.compat.buffer_ops import BufferResourceDescriptor, buffer_load, buffer_store, create_buffer_resource

__all__ = ["BufferResourceDescriptor", "buffer_load", "buffer_store", "create_buffer_resource"]
