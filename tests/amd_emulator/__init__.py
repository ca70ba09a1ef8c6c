"""An AMD GPU for tests: real code objects, run through real hip-python. See README.md."""
