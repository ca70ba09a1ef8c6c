"""What only AMD targets have."""
