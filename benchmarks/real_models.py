"""ResNet-50 and MiniLM, as given and after `optimize`, beside Triton if it is given."""

import argparse
import contextlib
import copy
import json
import random
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from tests.support import exports, v2
from tests.support.hub import texts
from tests.support.server import MLSERVER, Server

from . import load, servers
from .bulk_text import SOURCE, fitting_sentences
from .workloads import photo

SAMPLES = 300
FLOOR_OVER_TRITON = 1.0
OPTIMIZED_FLOOR_OVER_TRITON = 1.8
# With many callers, the least speed as a multiple of that of `--before`.
FLOOR_OVER_BEFORE = 0.97
# They come with scikit-image and scikit-learn.
PHOTOGRAPHS = (
    *("astronaut.png", "camera.png", "chelsea.png", "coffee.png"),
    *("motorcycle_left.png", "rocket.jpg", "china.jpg", "flower.jpg"),
)
TRITON_MODEL = """
backend: "python"
instance_group [{count: 2, kind: KIND_CPU}]
input {name: "%s", data_type: %s, dims: %s}
output {name: "%s", data_type: TYPE_FP32, dims: [-1]}
max_batch_size: %d
"""


@dataclass(frozen=True)
class RealModel:
    title: str
    source: str
    # The same floor for one caller.
    lone_floor_over_before: float
    connections: int
    # Writes samples for `optimize` to a path, from the environment with Optimum.
    write_samples: Callable[[Path, Path], None]
    requests: Callable[[], list[dict[str, np.ndarray]]]
    output: str
    # Triton's input, and its script.
    triton_input: tuple[str, str, list[int]]
    triton_script: str


def write_pictures(path: Path, environment: Path) -> None:
    """Random crops, each with at least 60% of a photograph's width and height."""
    packages = next(environment.glob("lib/*/site-packages"))
    choose = random.Random(0)
    files = [next(packages.glob(f"sk*/data*/**/{name}")) for name in PHOTOGRAPHS]
    path.mkdir()
    for number in range(SAMPLES):
        picture = Image.open(files[number % len(files)]).convert("RGB")
        margins = [choose.uniform(0, 0.2) * side for side in picture.size * 2]
        crop = ImageOps.crop(picture, tuple(map(int, margins)))
        (ImageOps.mirror(crop) if choose.random() < 0.5 else crop).save(
            path / f"{number}.jpg"
        )


def write_sentences(path: Path, _: Path) -> None:
    """These are others than those that are timed."""
    path.write_text("\n".join(fitting_sentences(256 + SAMPLES)[256:]))


MODELS = {
    "resnet": RealModel(
        "ResNet-50, binary tensor",
        "microsoft/resnet-50",
        1.4,
        4,
        write_pictures,
        lambda: [{"pixel_values": photo()}],
        "logits",
        ("pixel_values", "TYPE_FP32", [3, 224, 224]),
        "triton_model.py",
    ),
    "minilm": RealModel(
        "MiniLM, sentences",
        SOURCE,
        1.0,
        16,
        write_sentences,
        lambda: [
            {"text_input": texts(text)}
            for text in fitting_sentences(256 + SAMPLES)[:256]
        ],
        "embedding",
        ("text_input", "TYPE_STRING", [1]),
        "triton_embedder.py",
    ),
}


def optimize(
    model: RealModel, given: Path, output: Path, options: argparse.Namespace
) -> dict:
    """The winner. If there is none, the model as given stands in."""
    model.write_samples(samples := output.with_name("samples"), options.environment)
    command = [MLSERVER + "-onnx-openvino", "optimize", given, "--json"]
    command += ["--samples", samples, "--output", output]
    report = json.loads(subprocess.check_output(command))
    if not report["winner"]:
        shutil.copytree(given, output)
    return report["winner"] or report["candidates"][0]


def write_for_triton(model: RealModel, given: Path, root: Path) -> None:
    """It gets the model with batching and without, and the faster counts."""
    for name, size in (("single", 1), ("batched", 8)):
        (version := root / "models" / name / "1").mkdir(parents=True)
        (version / "graph.bin").symlink_to(given / "model.onnx")
        (version / "tokenizer.json").symlink_to(given / "tokenizer.json")
        shutil.copy(servers.PEERS / model.triton_script, version / "model.py")
        shutil.copy(servers.PEERS / "triton_model.py", version / "graph_model.py")
        config = TRITON_MODEL % (*model.triton_input, model.output, size)
        (version.parent / "config.pbtxt").write_text(
            config + "dynamic_batching {}" * (size > 1)
        )


class Target:
    """One model on one server, with the bodies of its requests."""

    def __init__(
        self, server: Server, name: str, model: RealModel, has_rows: bool
    ) -> None:
        self._server = server
        self._model = model
        self.connections = model.connections
        self._path = f"/v2/models/{name}/infer"
        # Triton wants a batch dimension before the text.
        self._framed = [
            v2.framed(
                **{n: a[None] if has_rows and a.ndim == 1 else a for n, a in r.items()}
            )
            for r in model.requests()
        ]

    def answers(self) -> np.ndarray:
        self._server.http.close()  # The server may be about to close it as idle.
        replies = (self._server.post(self._path, **each) for each in self._framed[:16])
        return np.concatenate([v2.read(reply)[self._model.output] for reply in replies])

    def alone(self) -> "Target":
        """Returns the same target for one caller."""
        other = copy.copy(self)
        other.connections = 1
        return other

    def rate(self, seconds: int) -> float:
        requests = [(each["data"], each["headers"]) for each in self._framed]
        url = self._server.url + self._path
        run = load.over_rest(url, requests, self.connections, seconds)
        # This waits out the requests that the load generator left behind.
        self._server.http.close()
        self._server.post(self._path, **self._framed[0]).raise_for_status()
        return run.answers / run.seconds


@contextlib.contextmanager
def start_all(
    model: RealModel, given: Path, root: Path, triton: Path | None, before: Path | None
) -> Iterator[dict[str, Target]]:
    (root / "ours/given").symlink_to(given)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.with_defaults(root / "ours")).wait()
        targets = {
            name: Target(ours, name, model, False) for name in ("given", "optimized")
        }
        if before:
            (root / "before").mkdir()
            (root / "before/given").symlink_to(given)
            earlier = stack.enter_context(
                servers.with_defaults(root / "before", before)
            )
            targets["before"] = Target(earlier.wait(), "given", model, False)
            for name in ("given", "before"):
                targets[f"{name}, alone"] = targets[name].alone()
        if triton:
            write_for_triton(model, given, root / "triton")
            peer = stack.enter_context(
                servers.launch_triton(root / "triton", triton)
            ).wait()
            for name in ("single", "batched"):
                targets[name] = Target(peer, name, model, True)
                np.testing.assert_allclose(
                    targets[name].answers(), targets["given"].answers(), atol=1e-3
                )
        yield targets


def measure(
    targets: dict[str, Target], rounds: int, seconds: int
) -> dict[str, np.ndarray]:
    """The rate of each in each round. A first round only warms up."""
    rates: dict[str, list[float]] = {name: [] for name in targets}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(list(targets), len(targets)):
            rates[name].append(targets[name].rate(seconds))
    return {name: np.array(found[1:]) for name, found in rates.items()}


def report(model: RealModel, winner: dict, rates: dict[str, np.ndarray]) -> list[str]:
    """Prints the model's rows, and returns the floors that it misses."""
    peers = [rates[name] for name in ("single", "batched") if name in rates]
    triton = max(peers, key=statistics.median, default=None)
    given = rates["given"]
    agreement = "{measure} {mean:.3f}".format_map(winner["agreement"])
    for title, own, agreed in (
        ("as given", given, ""),
        (f"after `optimize`: {winner['name']}", rates["optimized"], agreement),
    ):
        over = "-" if triton is None else f"{statistics.median(own / triton):.2f}x"
        gain = statistics.median(own / given)
        cells = f"{statistics.median(own):.0f} | {over} | {gain:.2f}x"
        print(f"| {model.title}, {title} | {cells} | {agreed} |", flush=True)
    missed = []
    if triton is not None and statistics.median(given / triton) < FLOOR_OVER_TRITON:
        missed.append(f"{model.title} as given under {FLOOR_OVER_TRITON}x Triton")
    over_triton = None if triton is None else rates["optimized"] / triton
    if (
        over_triton is not None
        and statistics.median(over_triton) < OPTIMIZED_FLOOR_OVER_TRITON
    ):
        missed.append(
            f"{model.title}, optimized: under {OPTIMIZED_FLOOR_OVER_TRITON}x Triton"
        )
    return missed


def report_over_before(model: RealModel, rates: dict[str, np.ndarray]) -> Iterator[str]:
    """Prints two more rows, and yields the floors that they miss."""
    for callers, ending, floor in (
        ("one caller", ", alone", model.lone_floor_over_before),
        ("many callers", "", FLOOR_OVER_BEFORE),
    ):
        own = rates[f"given{ending}"]
        gain = statistics.median(own / rates[f"before{ending}"])
        title = f"{model.title}, {callers}"
        print(f"| {title} | {statistics.median(own):.0f} | | | {gain:.2f}x --before |")
        if gain < floor:
            yield f"{title} under {floor}x --before"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="a venv with Optimum")
    parser.add_argument("--triton", type=Path, help="a venv with nvidia-pytriton")
    parser.add_argument("--before", type=Path, help="a checkout to compare with")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=int, default=3, help="of each measurement")
    options = parser.parse_args()
    missed = []
    print("| Model | Requests/s | Over Triton | Over ours as given | Agreement |")
    print("|---|--:|--:|--:|---|")
    for name in [options.only] if options.only else MODELS:
        model = MODELS[name]
        given = exports.export(options.environment, model.source, exports.FOLDER / name)
        if model.source == SOURCE:
            hf_hub_download(SOURCE, "sentence_bert_config.json", local_dir=given)
        with tempfile.TemporaryDirectory() as folder:
            (root := Path(folder)).joinpath("ours").mkdir()
            winner = optimize(model, given, root / "optimized", options)
            (root / "optimized").rename(root / "ours/optimized")
            with start_all(
                model, given, root, options.triton, options.before
            ) as targets:
                rates = measure(targets, options.rounds, options.seconds)
        missed += report(model, winner, rates)
        if options.before:
            missed += report_over_before(model, rates)
    print(f"\nFloors missed: {', '.join(missed) or 'none of those measured'}")


if __name__ == "__main__":
    main()
