"""Converts a language model's weights: from safetensors, or from ONNX to fewer bits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from ...config.hub.model_config import read_config
from ...conversion.checkpoint.converter import CheckpointConverter
from ...conversion.checkpoint.errors import Unsupported
from ...conversion.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from ...conversion.request import BITS, WEIGHTS
from ...conversion.weights import quantise_file
from ...core.progress import Status, progress, say
from ...loading.memory import require_memory
from .export import refuse_own_code
from .kept import kept, require_space, short_digest
from .source import PullRequest, Source


def built(source: Source, snapshot: Path, request: PullRequest) -> Path:
    """Returns a folder with a decoder that was built from the source's safetensors.

    `snapshot` has the source's JSON files. This raises `Unsupported` if only Optimum
    could convert the model.
    """
    names = set(source.names)
    if "modules.json" in names:
        raise Unsupported("it is an embedder")
    if "config.json" not in names or names.isdisjoint([SINGLE_FILE, INDEX_FILE]):
        raise Unsupported(f"it lacks config.json or {SINGLE_FILE}")
    if "tokenizer.json" not in names and names & {"tokenizer.model", "vocab.json"}:
        raise Unsupported("its tokenizer has no tokenizer.json")
    converter = CheckpointConverter(snapshot)
    refuse_own_code(read_config([snapshot]))
    size = converter.converted_bytes(request.bits)
    if request.is_loaded_here:
        options = {
            f"`--weights {name}`": converter.converted_bytes(BITS[change])
            for name, change in WEIGHTS.items()
        }
        require_memory(size, options)
    form = request.weights or "f32"

    def write(draft: Path) -> None:
        require_space(draft, size)
        source.fetch([SINGLE_FILE if SINGLE_FILE in names else INDEX_FILE])
        source.fetch(shard_names(snapshot))
        with _converting(source, form, lambda: Status(converter.done)):
            converter.convert(request.bits, draft)
        source.require_unchanged()

    return kept(source.home(), source.version(), form, write)


def quantised(source: Source, graphs: Sequence[Path], request: PullRequest) -> Path:
    """Returns a folder with these graphs in the bits that were asked for."""
    status = Status()

    def write(draft: Path) -> None:
        with _converting(source, str(request.weights), lambda: status):
            for graph in graphs:
                convert(graph, draft)
        source.require_unchanged()

    def convert(graph: Path, draft: Path) -> None:
        def report(done: float) -> None:
            nonlocal status
            status = Status(done, graph.name)

        assert request.bits
        quantise_file(graph, draft / graph.name, request.bits, False, report)

    form = f"{request.weights}-{short_digest(graphs)}"
    return kept(source.home(), source.version(), form, write)


@contextlib.contextmanager
def _converting(
    source: Source, form: str, status: Callable[[], Status]
) -> Iterator[None]:
    title = f"converting {source.name} to {form}"
    say(title)
    # The products are small. On a busy machine, BLAS's threads only wait for each
    # other.
    with progress(title, status), threadpool_limits(1):
        yield
