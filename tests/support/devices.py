from flydsl.runtime.placement import matching_gpu
from flydsl.targets import get_target


def on_simulator(target):
    """Whether host arrays for this target run on the simulator, rather than on a GPU or the AMD emulator."""
    return matching_gpu(get_target(target)) is None
