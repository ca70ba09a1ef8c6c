"""What a program says about itself: `explain()` and the picture of its graph."""
