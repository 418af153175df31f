"""Loads many models into real servers, one after another."""

import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import graphs, v2
from tests.support.server import Server

SERVERS = 2
# A server's metrics grow with every model that it has had, and cases read them often.
CASES_A_SERVER = 50


class Served:
    def __init__(self, server, name, load_reply):
        self.server, self.name = server, name
        self.load_error = None if load_reply.ok else load_reply.text

    def infer(self, inputs):
        path = f"/v2/models/{self.name}/infer"
        return self.server.post(path, **v2.framed(**inputs))

    def facts(self):
        return self.server.get(f"/v2/models/{self.name}").json()["parameters"]

    def fallbacks(self, **labels):
        return self.server.metric("openvino_fallbacks_total", model=self.name, **labels)


@contextlib.contextmanager
def loaded(server, root, name, model):
    graphs.save(root / name, model)
    try:
        yield Served(server, name, server.post(f"/v2/repository/models/{name}/load"))
    finally:
        server.post(f"/v2/repository/models/{name}/unload")
        shutil.rmtree(root / name)


def for_each(cases, judge):
    """`judge(case, served)` of each case, by its name. A case has a `model` too."""

    def serve(share):
        settings = {"load_models_at_startup": False, "openvino_poll_seconds": 0}
        results = {}
        with (
            tempfile.TemporaryDirectory() as root,
            Server(root, openvino_model_control=True, **settings) as server,
        ):
            server.wait("/v2/health/live")
            for case in share:
                with loaded(server, Path(root), case.name, case.model) as served:
                    results[case.name] = judge(case, served)
        return results

    starts, results = range(0, len(cases), CASES_A_SERVER), {}
    with ThreadPoolExecutor(SERVERS) as pool:
        for share in pool.map(serve, [cases[n : n + CASES_A_SERVER] for n in starts]):
            results |= share
            print(f"  {len(results):,} of {len(cases):,}", flush=True)
    return results
