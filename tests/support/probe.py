"""A model around `probe_pipeline`, and requests that it holds until told."""

import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.support import graphs, v2
from tests.support.server import eventually

TEXT = np.array([b"abc"], object)


def save(folder, suffix="!", **extra):
    graphs.save(folder, graphs.adder(1))
    pipeline = {"type": "pipeline.Probe", "suffix": suffix}
    graphs.save_settings(folder, {"pipeline": pipeline, **extra})
    shutil.copy(Path(__file__).with_name("probe_pipeline.py"), folder / "pipeline.py")


def over_rest(server, model="probe", timeout=60, **parameters):
    body = {"text_input": "abc", **parameters}
    return server.post(f"/v2/models/{model}/generate", json=body, timeout=timeout)


def over_grpc(server, model="probe", timeout=60, **parameters):
    request = v2.grpc_request(model, text_input=TEXT)
    for key, value in parameters.items():
        request.parameters[key].string_param = value
    with server.channel() as channel:
        return v2.grpc_read(v2.stub(channel).ModelInfer(request, timeout=timeout))


@contextlib.contextmanager
def held(server, send=over_rest, model="probe"):
    """Yields the future of a request that is at work until the block ends."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        started, release = Path(folder, "started"), Path(folder, "release")
        future = pool.submit(
            send, server, model, touch=str(started), until=str(release)
        )
        try:
            eventually(started.exists)
            yield future
        finally:
            release.touch()
