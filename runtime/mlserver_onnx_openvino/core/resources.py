"""How much CPU and memory this process may use."""

import errno
import hashlib
import math
import mmap
import os
import platform
import re
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path("/")
# For cgroups of version 2 and then 1: the file of the limit, the file of the usage, and
# the prefix of the keys for the page cache, which the kernel can drop.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_INTEGER_FLAGS = re.compile(r"avx2|avx512bw|\w*vnni\w*|amx_int8|asimddp|i8mm")
_PRECISION_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16"},
    "f16": {"avx512_fp16", "amx_fp16"},
}
_PROBE_SECONDS = 0.15
_MIN_QUIET_SHARE = 0.8
_NO_SPACE = "space in TMPDIR, where it keeps a copy of each model"
_SHORTAGES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_SPACE),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "file descriptors"),
    errno.ENOMEM: "memory",
    errno.EAGAIN: "processes or threads",
}


def shortage_in(message: str) -> str | None:
    """Returns the resource that ran out, if the message is about a shortage.

    It looks for the system's own text for the error, which survives any library or
    process that the error passes through.
    """
    for number, resource_name in _SHORTAGES.items():
        if (words := os.strerror(number)) in message:
            return f"{resource_name} ({words})"
    return None


def available_cpus(root: Path = _ROOT) -> int:
    """The cores we may run on, or the container's quota if that is less."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _quotas(root).values())]))


def is_machine_busy(threads: int) -> bool:
    """Returns whether other work keeps this many threads from getting a core each."""
    count = min(threads, available_cpus())
    block = bytes(1 << 20)

    def share_of_a_core(_: int) -> float:
        started = time.monotonic()
        cpu_started = time.thread_time()
        while (took := time.monotonic() - started) < _PROBE_SECONDS:
            # Hashing releases the GIL.
            hashlib.sha256(block)
        return (time.thread_time() - cpu_started) / took

    with ThreadPoolExecutor(count) as pool:
        return min(pool.map(share_of_a_core, range(count))) < _MIN_QUIET_SHARE


def unused_cpu_seconds(root: Path = _ROOT) -> dict[str, float]:
    """Returns a counter for the cores that we may run on, and one for each quota.

    Each grows by the CPU time that no process has used.
    """
    counters = {}
    rows = (line.split() for line in _read(root / "proc/stat").splitlines())
    # These two columns are the time when a core was idle, or waited for a disk.
    if idle := {row[0]: row[4:6] for row in rows if row}:
        cores = os.sched_getaffinity(0)
        ticks = sum(int(n) for core in cores for n in idle.get(f"cpu{core}", []))
        counters["cores"] = ticks / os.sysconf("SC_CLK_TCK")
    for folder, quota in _quotas(root).items():
        used = _number(folder / "cpu.stat", "usage_usec") / 1e6
        used = used or int(_read(folder / "cpuacct.usage") or 0) / 1e9
        counters[str(folder)] = quota * time.monotonic() - used
    return counters


def cpu_name(root: Path = _ROOT) -> str:
    return _cpu_fact(root, "model name") or platform.processor() or platform.machine()


def cpu_flags(root: Path = _ROOT) -> list[str]:
    return sorted((_cpu_fact(root, "flags") or _cpu_fact(root, "Features")).split())


def integer_instructions(root: Path = _ROOT) -> list[str]:
    """Returns this CPU's instruction sets that decide which INT8 kernels run."""
    return list(filter(_INTEGER_FLAGS.fullmatch, cpu_flags(root)))


def has_vnni(root: Path = _ROOT) -> bool:
    """Without VNNI, an x86 CPU can overflow in products of INT8 values."""
    return "vnni" in _cpu_fact(root, "flags")


def has_precision(precision: str, root: Path = _ROOT) -> bool:
    """Returns whether this CPU has instructions for products in that type of float."""
    flags = _PRECISION_FLAGS.get(precision)
    return flags is None or not flags.isdisjoint(cpu_flags(root))


def _cpu_fact(root: Path, key: str) -> str:
    match = re.search(rf"^{key}\s*: (.*)", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else ""


def memory_limit(root: Path = _ROOT) -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    return min([_physical_memory(), *(limit for limit, _ in _memory_groups(root))])


def free_memory(root: Path = _ROOT) -> int:
    """How many more bytes the container can take before something in it is killed."""
    machine = _number(root / "proc/meminfo", "MemAvailable:") * 1024
    groups = (limit - used for limit, used in _memory_groups(root))
    return min([machine or _physical_memory(), *groups])


def is_in_memory(folder: Path, root: Path = _ROOT) -> bool:
    """Returns whether the files in a folder take memory, as they do in a tmpfs."""
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = _read(root / "proc/self/mountinfo").splitlines()
    return any(line.split()[2] == number and " - tmpfs " in line for line in mounts)


def own_memory() -> int:
    """This process's resident bytes, without the files that it has mapped."""
    if not (sizes := _read(_ROOT / "proc/self/statm")):
        # macOS has no such file. There, this is the peak so far, in bytes.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, resident, shared, _ = sizes.split(maxsplit=3)
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _quotas(root: Path) -> dict[Path, float]:
    """Returns the CPUs of each cgroup that has a quota."""
    quotas = {}
    for folder in _cgroups(root, "cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(_read(folder / name) for name in names).split()
        # No quota reads "max" in version 2 and "-1" in version 1.
        if len(words) == 2 and words[0].isdecimal():
            quotas[folder] = int(words[0]) / int(words[1])
    return quotas


def _memory_groups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the usage of each cgroup that has a limit."""
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (limit := _read(folder / limit_file).strip()).isdecimal():
                usage = int(_read(folder / usage_file) or 0)
                keys = (f"{prefix}inactive_file", f"{prefix}active_file")
                cache = sum(_number(folder / "memory.stat", key) for key in keys)
                yield int(limit), usage - cache


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups, and of its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own_group = Path(path.lstrip("/"))
        for mount in {controllers, controller} if controllers else [""]:
            for group in [own_group, *own_group.parents]:
                yield root / "sys/fs/cgroup" / mount / group


def _number(path: Path, key: str) -> int:
    """The number after `key` in a file of keys and numbers, or 0."""
    words = _read(path).split()
    return int(words[words.index(key) + 1]) if key in words else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
