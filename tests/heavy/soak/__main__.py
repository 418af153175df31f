"""Mixed load with bad requests, version swaps, killed processes and stalled clients."""

import argparse
import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from tests.heavy.soak.crowds import Crowd, add_shared_models
from tests.support import graphs
from tests.support.server import Server, eventually

from .callers import Caller
from .losses import Losses
from .saboteurs import VICTIMS, Saboteur, add_victims
from .schemas import SchemaCaller, add_schema_model
from .speech import SpeechCaller, add_speech_model

# Memory is flat if its last quarter is within this of its second.
GROWTH_ALLOWED = 1.1
CALLERS = 8


def swap_versions(home, end):
    """Returns how many swaps there were."""
    version = 1
    while time.monotonic() < end:
        time.sleep(5)
        version += 1
        path = graphs.save(home / str(version), graphs.adder(version))
        if version % 5 == 0:
            path.write_bytes(b"corrupt")
        if version % 3 == 0:
            graphs.save(home / str(version - 1), graphs.adder(version - 1))
        shutil.rmtree(home / str(version - 3), ignore_errors=True)
    return version - 1


def cap_memory(server, cap, end):
    """Kills the server if its processes pass the cap together, as a container would.

    Returns each sample of all of them and of the server's own process, in MB. Pages of
    files are left out, as the kernel can drop those.
    """
    samples, own = [], psutil.Process(server.process.pid)
    while time.monotonic() < end:
        sizes = []
        for process in [own, *own.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                info = process.memory_info()
                sizes.append((info.rss - info.shared) / 1e6)
        samples.append((sum(sizes), sizes[0]))
        if sum(sizes) > cap:
            server.process.kill()
            raise MemoryError(f"the server took {sum(sizes):.0f} MB")
        time.sleep(0.1)
    return np.array(samples)


def soak(server, root, options):
    """Prints the results, and returns whether all is well."""
    spared = server.wait().model_processes()
    losses = Losses(server)
    add_victims(root)
    for name in VICTIMS:
        server.wait(f"/v2/models/{name}/ready")
    # These prepare their files now, as that would take minutes beside the load.
    actors = [
        (actor(server, n), kind)
        for actor in (Crowd, SchemaCaller, SpeechCaller)
        for n, kind in enumerate(actor.KINDS)
    ]
    end = time.monotonic() + options.seconds
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(CALLERS * 4) as pool:
        channels = [stack.enter_context(server.channel()) for _ in range(CALLERS)]
        runs = [
            pool.submit(
                Caller(server, channels[n], ["m", "apart"][n % 2], n).run, end, losses
            )
            for n in range(CALLERS)
        ]
        runs += [
            pool.submit(Saboteur(server, spared, n).run, kind, end, losses)
            for n, kind in enumerate(Saboteur.KINDS)
        ]
        runs += [pool.submit(actor.run, kind, end, losses) for actor, kind in actors]
        runs.append(pool.submit(losses.cause, end))
        swaps = pool.submit(swap_versions, root / "m", end)
        memory = cap_memory(server, options.memory_mb, end)
        counts = sum((run.result() for run in runs), Counter())
    for outcome in sorted({*counts, "wrong", "failed"}):
        print(f"{outcome}: {counts[outcome]}")
    restarts = server.wait().metric("openvino_restarts_total")
    tracebacks = server.log.count("Traceback")
    print(f"version swaps: {swaps.result()}; restarts: {restarts:g}")
    print(f"tracebacks: {tracebacks}")
    for gauge in ("openvino_requests_in_flight", "openvino_held_bytes"):
        eventually(lambda gauge=gauge: not server.metric(gauge), 10)
    print(f"peak memory: {memory[:, 0].max():.0f} MB, of a cap of {options.memory_mb}")
    grew = False
    for title, series in zip(("all processes", "the server"), memory.T, strict=True):
        quarters = [statistics.median(part) for part in np.array_split(series, 4)]
        print(f"memory of {title} in each quarter, MB:", *map(round, quarters))
        grew |= quarters[3] > GROWTH_ALLOWED * quarters[1]
    return not (counts["wrong"] or counts["failed"] or tracebacks or grew)


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="at least 30")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--frontends", type=int, default=3)
    parser.add_argument("--mode", choices=["fast", "stock"], default="fast")
    parser.add_argument("--memory-mb", type=int, default=2000, help="the cap")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name, isolation in [("m", "auto"), ("apart", "process")]:
            graphs.save(root / name / "1", graphs.adder(1))
            graphs.save_settings(
                root / name, {"isolation": isolation}, max_batch_size=16
            )
        add_shared_models(root)
        add_schema_model(root)
        add_speech_model(root)
        with Server(
            root,
            parallel_workers=options.workers,
            openvino_server=options.mode,
            openvino_frontends=options.frontends,
            openvino_poll_seconds=0.5,
            openvino_client_timeout_seconds=5,
            openvino_max_request_bytes=16 << 20,
        ) as server:
            sys.exit(not soak(server, root, options))


if __name__ == "__main__":
    main()
