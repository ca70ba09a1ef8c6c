"""Plans for block-scaled products. They are those of dots, with a step along K for each scale."""
