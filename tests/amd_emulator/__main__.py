"""Runs a Python program on an emulated AMD GPU.

    python -m tests.amd_emulator ARCH script.py [arguments]
    python -m tests.amd_emulator ARCH -m pytest [arguments]

ARCH is gfx942, gfx950, gfx1100, gfx1101, gfx1151, gfx1200, gfx1201 or gfx1250.
"""

import os
import sys

from tests.amd_emulator.run_hsaco import CHIPS
from tests.amd_emulator.runner import environment

if len(sys.argv) < 3 or sys.argv[1] not in CHIPS:
    sys.exit(__doc__)
os.execve(sys.executable, [sys.executable, *sys.argv[2:]], environment(sys.argv[1]))
