"""The functions of `fg`."""
