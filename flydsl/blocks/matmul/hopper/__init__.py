"""Matrix products by TMA and `wgmma`."""
