"""Rewrites that every graph goes through before it is scheduled."""
