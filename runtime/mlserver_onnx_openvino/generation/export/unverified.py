"""Runs a generator's graphs as they were exported, in little memory.

This is slow, and only serves as the reference for a conversion. The weights are neither
copied nor packed: each run reads them from the model's own files.
"""

import contextlib
import mmap
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ...config.hub.model_config import Config
from ...core.tensors import Tensors
from ...engine.sessions import open_for_inspection
from ...graph import interface, storage
from ...graph.external_data import bits_of_each, is_external, place_of
from ...graph.protos import assign, graphs
from ..decoder import Decoder, StageGraph
from .verification.export import read_export

_RELEASE_SECONDS = 0.02


@contextlib.contextmanager
def unverified_decoder(
    files: Sequence[Path],
    config: Config,
    scratch: Path,
    threads: int,
    chunk_tokens: int,
) -> Iterator[Decoder]:
    """Yields the decoder of a model that reads text. `scratch` is an empty folder."""
    stored = {
        file.name: storage.load(file, scratch, f"{file.stem}.", copies_external=False)
        for file in files
    }
    export = read_export(stored, config, None)
    weights = _MappedWeights(scratch)
    stages = {
        stage: _open(each.model, weights, scratch / f"{stage}.onnx", threads)
        for stage, each in export.models.items()
    }
    with weights.released_as_read():
        yield Decoder(export.layout, stages, chunk_tokens)


class _MappedWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._maps: dict[str, mmap.mmap] = {}

    def take_from(self, model: onnx.ModelProto) -> Tensors:
        """Turns the model's large weights into inputs, and returns their values."""
        values = {}
        for graph in graphs(model.graph):
            for tensor in filter(is_external, graph.initializer):
                if bits_of_each(tensor) < 8:
                    # NumPy has no packed type for these, so they stay in the graph.
                    tensor.raw_data = b"".join(place_of(tensor).chunks(self._folder))
                    tensor.ClearField("external_data")
                    tensor.ClearField("data_location")
                    continue
                location, offset, _ = place_of(tensor)
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                memory = self._map(location)
                values[tensor.name] = np.ndarray(
                    tuple(tensor.dims), dtype, memory, offset
                )
                model.graph.input.append(
                    helper.make_tensor_value_info(
                        tensor.name, tensor.data_type, tensor.dims
                    )
                )
            assign(
                graph.initializer,
                [t for t in graph.initializer if t.name not in values],
            )
        return values

    @contextlib.contextmanager
    def released_as_read(self) -> Iterator[None]:
        """Keeps unmapping the pages that were read, as one run reads all of them."""
        ended = threading.Event()

        def release() -> None:
            while not ended.wait(_RELEASE_SECONDS):
                for memory in self._maps.values():
                    memory.madvise(mmap.MADV_DONTNEED)

        thread = threading.Thread(target=release, name="release weights")
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _map(self, location: str) -> mmap.mmap:
        if location not in self._maps:
            with (self._folder / location).open("rb") as file:
                self._maps[location] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return self._maps[location]


def _open(
    model: onnx.ModelProto, weights: _MappedWeights, path: Path, threads: int
) -> StageGraph:
    inputs = interface.read_signature(model)[0].inputs
    values = weights.take_from(model)
    storage.save(model, path)
    session = open_for_inspection(path, threads)
    return StageGraph(lambda given: session.run(given | values), inputs)
