"""`flydsl doctor`: what this machine has, and whether each plan gives right results on it."""
