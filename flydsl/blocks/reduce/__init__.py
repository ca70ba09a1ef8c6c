"""Reductions and scans among threads and blocks."""
