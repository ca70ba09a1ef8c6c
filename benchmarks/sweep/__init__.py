"""Seeded random PyTorch programs of realistic size, to find the slow ones before users do."""
