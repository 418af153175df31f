"""How much CPU this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_cpus(root: Path = Path("/")) -> int:
    """The cores we may run on, or the container's quota if that is less."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The quota of each cgroup that holds this process: any ancestor's applies too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mounts, files = [""], ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mounts = [controllers, "cpu"]
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for mount in mounts:
            for group in [own, *own.parents]:
                folder = root / "sys/fs/cgroup" / mount / group
                words = " ".join(_read(folder / name) for name in files).split()
                # No quota reads "max" in version 2 and "-1" in version 1.
                if len(words) == 2 and words[0].isdecimal():
                    yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
