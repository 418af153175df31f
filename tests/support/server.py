"""A real `mlserver start` on free loopback ports."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

REPOSITORY = "mlserver_onnx_openvino.VersionedRepository"
PROJECT = Path(__file__).parents[2]
MLSERVER = str(Path(sys.executable).with_name("mlserver"))


# Below the ports that the system hands out, where a client's connection could take one
# before its server starts. Each process walks a stretch of its own.
_FIRST_PORT = 10_000 + os.getpid() % 100 * 200
_CANDIDATES = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 200))


def free_ports(count):
    def is_free(port):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return True
        return False

    return list(itertools.islice(filter(is_free, _CANDIDATES), count))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """Keywords are MLServer's settings; None leaves one at its default."""

    cache = ""

    def __init__(
        self, folder, *, env=None, command=None, popen=None, ports=None, **settings
    ):
        self.port, self.grpc_port, self.metrics_port = ports or free_ports(3)
        self.url = f"http://127.0.0.1:{self.port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.http = requests.Session()
        self.http.trust_env = False
        self._scratch = tempfile.TemporaryDirectory()
        self.scratch = Path(self._scratch.name)
        self.scratch.chmod(0o777)
        self._log = self.scratch / "log"
        settings = {
            "host": "127.0.0.1",
            "http_port": self.port,
            "grpc_port": self.grpc_port,
            "metrics_port": self.metrics_port,
            "parallel_workers": 0,
            "debug": False,
            "model_repository_implementation": REPOSITORY,
            "openvino_poll_seconds": 0.1,
            "openvino_cache_dir": self.cache,
            "openvino_frontends": int(os.environ.get("TEST_FRONTENDS", "1")),
            **settings,
        }
        self._frontends = settings["openvino_frontends"] or 0
        variables = {
            f"MLSERVER_{key.upper()}": v if isinstance(v, str) else json.dumps(v)
            for key, v in settings.items()
            if v is not None
        }
        variables |= {"PYTHONUNBUFFERED": "1", "TMPDIR": str(self.scratch)}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                command or [MLSERVER, "start", str(folder)],
                env=os.environ | (env or {}) | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **{"cwd": self.scratch, **(popen or {})},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._scratch.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait(self, path="/v2/health/ready", seconds=180):
        def answers():
            assert self.process.poll() is None, self.log[-3000:]
            with contextlib.suppress(requests.ConnectionError):
                return self.get(path).ok
            return False

        eventually(answers, seconds)
        return (
            self.wait_for_frontends()
            if self._frontends > 1 and "health/ready" in path
            else self
        )

    def wait_for_frontends(self):
        """They start once the server is ready, if it has a use for them."""

        def are_up():
            counts = ["1", *re.findall(r"(\d+) front ends share", self.log)]
            return self.metric("openvino_frontends") == int(counts[-1])

        eventually(are_up)
        return self

    def get(self, path, **options):
        return self.http.get(self.url + path, timeout=60, **options)

    def post(self, path, **options):
        return self.http.post(self.url + path, **{"timeout": 120, **options})

    def channel(self):
        limits = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            # Each channel has a connection of its own.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        return grpc.insecure_channel(self.grpc_address, limits)

    def metrics(self):
        text = self.http.get(f"http://127.0.0.1:{self.metrics_port}/metrics").text
        return [s for f in text_string_to_metric_families(text) for s in f.samples]

    def metric(self, name, **labels):
        return sum(
            sample.value
            for sample in self.metrics()
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def children(self, word=""):
        """The descendants that have `word` in their command."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if word in " ".join(child.cmdline()[:6]):
                    found.append(child)
        return found

    def workers(self):
        return self.children("spawn_main")

    def model_processes(self):
        return self.children("backends.remote")

    def frontends(self):
        """The further ones."""
        return self.children(".frontends")

    def connections(self):
        """How many clients are connected to the REST port."""
        processes = [psutil.Process(self.process.pid), *self.frontends()]
        sockets = (each for process in processes for each in process.net_connections())
        return sum(bool(s.raddr) and s.laddr.port == self.port for s in sockets)

    def memory(self):
        """Bytes of the processes that serve, with shared pages counted once."""
        total, own = 0, psutil.Process(self.process.pid)
        for process in [
            own,
            *self.frontends(),
            *self.workers(),
            *self.model_processes(),
        ]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total
