"""Copy operations, the atoms that bind them to an element type, and their tiling over threads."""
