"""From a graph to regions: which values are stored, and which are computed together."""
