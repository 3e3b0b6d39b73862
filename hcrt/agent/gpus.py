"""A machine's GPUs, and the variables that show a worker some of them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

_CUDA, _ROCR, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
# AMD's libraries read these as places in the list that ROCR_VISIBLE_DEVICES has left, and CUDA's too.
_WITHIN_ROCR = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_NO_INTEL_GPU = "9999"  # Level Zero takes an empty mask for none at all, and skips a number that it lacks.
_NVIDIA, _AMD = Path("/proc/driver/nvidia/gpus"), Path("/sys/class/kfd/kfd/topology/nodes")


def find(env: Mapping[str, str], nvidia: Path = _NVIDIA, amd: Path = _AMD) -> tuple[str, ...]:
    """Return the names of the GPUs that a process with these variables may use."""
    variables = (_ROCR, _WITHIN_ROCR[0], _CUDA) if are_amd(env, nvidia, amd) else (_CUDA, _LEVEL_ZERO)
    for variable in variables:
        if variable in env:
            names = env[variable].split(",")
            return tuple(name for name in names if name not in ("", "-1", "NoDevFiles", _NO_INTEL_GPU))
    return tuple(map(str, range(len(os.listdir(nvidia)) if nvidia.is_dir() else _count_amd(amd))))


def are_amd(env: Mapping[str, str], nvidia: Path = _NVIDIA, amd: Path = _AMD) -> bool:
    """Slurm may set every maker's variable, and a processor may have AMD's graphics beside NVIDIA's card."""
    return not nvidia.is_dir() and (_count_amd(amd) > 0 or (_ROCR in env and _CUDA not in env))


def show_only(env: dict[str, str], names: Sequence[str], amd: bool) -> None:
    """Change a worker's variables so that it sees these GPUs and no others."""
    listed = ",".join(names)
    for variable in _WITHIN_ROCR:
        env.pop(variable, None)
    env[_CUDA] = ",".join(map(str, range(len(names)))) if amd else listed
    env[_ROCR] = listed
    # Level Zero cannot read the UUIDs that the others may go by.
    env[_LEVEL_ZERO] = listed if names and all(name[0].isdecimal() for name in names) else _NO_INTEL_GPU


def _count_amd(nodes: Path) -> int:
    """The driver lists processors too, with the id 0. A GPU that a cgroup withholds cannot be read."""
    count = 0
    for path in nodes.glob("*/gpu_id"):
        try:
            count += int(path.read_text()) != 0
        except OSError:
            continue
    return count
