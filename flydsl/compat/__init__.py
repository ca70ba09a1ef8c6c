"""What exists only so that programs for ROCm/FlyDSL, and for its earlier FLIR form, run here.

It is written over `dsl`. The public modules re-export its names at the paths that those programs import, and nothing
else in the package may use it.
"""
