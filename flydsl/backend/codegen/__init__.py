"""From a kernel's MLIR to a binary."""
