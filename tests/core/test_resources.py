import os

import pytest

from mlserver_onnx_openvino.core.resources import available_cpus

V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/pod\n2:memory:/pod"}
V2 = {"proc/self/cgroup": "0::/pod/app"}
V1_FOLDER = "sys/fs/cgroup/cpu,cpuacct"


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
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cpus(tmp_path) == cpus
