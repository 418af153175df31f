import contextlib
import os
import subprocess
import sys
import time

import pytest

from mlserver_onnx_openvino.core.resources import (
    available_cpus,
    free_memory,
    has_precision,
    is_in_memory,
    is_machine_busy,
    memory_limit,
    unused_cpu_seconds,
)

V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/pod\n2:memory:/pod"}
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1_FOLDER = "sys/fs/cgroup/cpu,cpuacct"


def written(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 64),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 64),
        (V2 | {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "10000 100000"}, 1),
        *(
            (
                V1
                | {f"{V1_FOLDER}/cpu.cfs_quota_us": quota}
                | {f"{V1_FOLDER}/cpu.cfs_period_us": "100000"},
                cpus,
            )
            for quota, cpus in [("400000", 4), ("-1", 64), ("9900000", 64)]
        ),
    ],
)
def test_the_quota_caps_the_cores(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert available_cpus(written(tmp_path, files)) == cpus


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {
            "sys/fs/cgroup/pod/cpu.max": "200000 100000",
            "sys/fs/cgroup/pod/cpu.stat": "usage_usec 5000000\nuser_usec 1",
        },
        V1
        | {
            f"{V1_FOLDER}/cpu.cfs_quota_us": "200000",
            f"{V1_FOLDER}/cpu.cfs_period_us": "100000",
            f"{V1_FOLDER}/cpuacct.usage": "5000000000",
        },
    ],
)
def test_unused_time_is_counted_on_our_cores_and_within_the_quota(
    tmp_path, monkeypatch, files
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2}, raising=False)
    monkeypatch.setattr(time, "monotonic", lambda: 10)
    rows = (f"cpu{core} 9 9 9 100 50 9" for core in ("", 0, 1, 2))
    files = files | {"proc/stat": "\n".join([*rows, "intr 7"])}
    counters = unused_cpu_seconds(written(tmp_path, files))
    assert list(counters.values()) == [300 / os.sysconf("SC_CLK_TCK"), 15]


def test_a_precision_needs_its_own_instructions(tmp_path):
    root = written(tmp_path, {"proc/cpuinfo": "flags : avx2 f16c avx512_bf16"})
    precisions = ("f32", "bf16", "f16")
    assert [has_precision(each, root) for each in precisions] == [True, True, False]


@pytest.mark.parametrize(
    "files",
    [
        V2
        | {
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "900",
            "sys/fs/cgroup/pod/memory.stat": "inactive_file 50\nactive_file 150",
        },
        V1
        | {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 200",
        },
    ],
)
def test_the_container_s_memory_is_read_and_its_cache_counts_as_free(tmp_path, files):
    root = written(tmp_path, files)
    assert (memory_limit(root), free_memory(root)) == (1000, 300)


def test_a_machine_whose_cores_are_all_taken_is_busy():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with contextlib.ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            process = stack.enter_context(
                subprocess.Popen(spin, stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            process.stdout.readline()
        assert is_machine_busy(1024)


@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
def test_a_folder_in_memory_is_told_from_one_on_a_disk(tmp_path, kind):
    device = tmp_path.stat().st_dev
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text(
        "20 1 999:9 / /run rw - tmpfs tmpfs rw\n"
        f"21 1 {os.major(device)}:{os.minor(device)} / /tmp rw shared:1 - {kind} x rw\n"
    )
    assert is_in_memory(tmp_path, tmp_path) == (kind == "tmpfs")
