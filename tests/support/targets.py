"""The targets for tests whose subject differs with the instruction set, and not with the size of the chip."""

from flydsl.targets import TARGETS

ISAS = tuple(name for name, target in TARGETS.items() if target.isa == name)
