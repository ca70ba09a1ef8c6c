"""Seeded random programs, run under random schedules and compared with the reference evaluator.

`python -m tests.support.random_programs 0:1000` runs a range of seeds and shrinks each failure.
"""
