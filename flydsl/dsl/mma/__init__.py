"""Matrix instructions: atoms, their tiling over a block, and `gemm`."""
