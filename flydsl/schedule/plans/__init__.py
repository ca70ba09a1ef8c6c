"""The plans, and the heuristics that complete them."""
