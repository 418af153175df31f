"""What becomes of a load when the process that verifies the model does not finish."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from mlserver_onnx_openvino.core.child import RESULT_FILE
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.engine.tuning import Tuning
from mlserver_onnx_openvino.loading import verified
from mlserver_onnx_openvino.loading.kinds import Inspection
from mlserver_onnx_openvino.verification.request import VerifyRequest
from tests.support import graphs
from tests.support.graphs import chain, node
from tests.support.server import eventually

CRASHING_OPENVINO = """
import os, pathlib, resource, sys
from mlserver_onnx_openvino.verification import trials
from mlserver_onnx_openvino.core import child
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
trials.open_openvino = lambda *_: os.abort()
child.answer(sys.argv[1], pathlib.Path(sys.argv[2]))
"""


@pytest.fixture
def verify(tmp_path):
    def run(onnx_model=None):
        path = graphs.save(
            tmp_path / "model", onnx_model or graphs.heavy(512, layers=9)
        )
        return verified.verify(Inspection(VerifyRequest(path, Tuning())), tmp_path).plan

    return run


@pytest.fixture
def kill_children(monkeypatch, tmp_path):
    """Ends each of the next children once it has written what holds after a crash."""
    signals, real = [], subprocess.Popen.communicate

    def communicate(child, *arguments, **options):
        if signals:
            eventually((tmp_path / RESULT_FILE).exists)
            os.kill(child.pid, signals.pop(0))
        return real(child, *arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "communicate", communicate)
    return signals.extend


def test_a_child_that_is_killed_is_started_again(verify, kill_children):
    kill_children([signal.SIGKILL])
    plan = verify()
    assert plan.fallback_reason is None
    assert plan.compared


def test_a_child_that_is_killed_twice_is_a_load_error(verify, kill_children):
    kill_children([signal.SIGTERM, signal.SIGKILL])
    with pytest.raises(LoadError, match="killed twice, by signal 9"):
        verify()


def test_after_a_crash_of_openvino_the_cpu_provider_is_verified_alone(
    tmp_path, monkeypatch
):
    def crash_on_openvino(function, folder, *_):
        command = [sys.executable, "-c", CRASHING_OPENVINO, function, folder]
        return subprocess.run(command).returncode, ""

    path = graphs.save(tmp_path / "model", graphs.adder(1))
    request = VerifyRequest(path, Tuning(verify=False, max_batch_size=8))
    monkeypatch.setattr(
        "mlserver_onnx_openvino.core.child.run_child", crash_on_openvino
    )
    plan = verified.verify(Inspection(request), tmp_path).plan
    assert plan.fallback_reason == "OpenVINO crashed on the model"
    assert plan.samples
    assert plan.unbatched_reason is None


def test_a_time_out_is_a_load_error(verify, monkeypatch):
    monkeypatch.setattr(verified, "_TIMEOUT_SECONDS", 0.05)
    before = psutil.Process().children()
    with pytest.raises(LoadError, match="timed out"):
        verify()
    assert psutil.Process().children() == before


def test_a_model_that_crashes_the_cpu_provider_is_not_served(verify):
    pool = node("MaxPool", "x", "y", kernel_shape=[1], strides=[0])
    with pytest.raises(LoadError, match="CPU provider crashed"):
        verify(chain([pool], ["n", 1, "k"]))
