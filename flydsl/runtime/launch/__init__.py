"""Calling a `@flyc.jit` function: arguments, guards, the host program and its launches."""
