"""Runs a Python program on an emulated AMD GPU.

    python -m tests.amd_emulator ARCH script.py [arguments]
    python -m tests.amd_emulator ARCH -m pytest [arguments]

ARCH is gfx942, gfx950, gfx1100, gfx1201 or gfx1250.
"""

import os
import sys

from tests.amd_emulator.runner import ARCHITECTURES, environment

if len(sys.argv) < 3 or sys.argv[1] not in ARCHITECTURES:
    sys.exit(__doc__)
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], environment(sys.argv[1]))
