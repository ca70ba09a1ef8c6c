"""Timed searches: over a program's plans, and over a hand-written kernel's constants."""
