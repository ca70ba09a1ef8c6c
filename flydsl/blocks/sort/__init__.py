"""Sorting and top-k along rows."""
