"""The fragment layout of the accumulators of `wgmma` and `mma.sync`."""

WARP = 32
BAND = 16  # the rows of one warp
PAIR = 2  # the neighbouring columns that one thread holds
QUAD = 4  # the threads that share a row
