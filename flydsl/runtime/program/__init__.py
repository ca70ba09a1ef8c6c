"""A compiled graph, and how its steps run."""
