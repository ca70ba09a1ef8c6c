"""The warm start: what one process has traced and planned, the next one reads from the disk cache."""
