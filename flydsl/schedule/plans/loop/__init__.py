"""Loops with tensor state as one kernel, in which each block carries its tiles of the state through the steps."""
