import types

import pytest

from mlserver_onnx_openvino.core import spare_cpus


@pytest.mark.parametrize(
    ("unused", "own", "suffice"),
    [
        ({"cores": 1.9}, 0, True),
        # What this process has used itself is no reason to hold back.
        ({"cores": 0.1}, 1.7, True),
        ({"cores": 0.1}, 0.9, False),
        # The machine is idle, but another process uses up the container's quota.
        ({"cores": 60, "quota": 0.1}, 0.9, False),
        ({}, 0, True),
    ],
)
def test_two_threads_need_about_two_cores_that_others_leave(
    monkeypatch, unused, own, suffice
):
    now = 5
    clock = types.SimpleNamespace(monotonic=lambda: now, process_time=lambda: own * now)
    monkeypatch.setattr(spare_cpus, "time", clock)
    monkeypatch.setattr(
        spare_cpus,
        "unused_cpu_seconds",
        lambda: {name: rate * now for name, rate in unused.items()},
    )
    spare = spare_cpus.SpareCpus()
    now = 8
    assert spare.suffice_for(2) == suffice
