"""What the runtime asks of a GPU, and the simulator in that role."""
