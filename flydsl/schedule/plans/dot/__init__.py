"""Plans for regions that hold dots."""
