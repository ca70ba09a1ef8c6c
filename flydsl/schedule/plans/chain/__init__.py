"""Plans for chains of dots and row reductions, whose tiles stay on the chip between their steps."""
