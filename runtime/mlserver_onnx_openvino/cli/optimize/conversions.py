"""Makes the files of each conversion of a model that is worth trying."""

import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...config.exports import files_to_read
from ...config.files import ModelFiles
from ...conversion.request import GRAPHS, Change, ConvertRequest
from ...core.child import call_in_child, status_of_child
from ...core.progress import progress
from ...core.tensors import Tensors
from ...core.threads import run_detached
from ...graph.storage import files_of


@dataclass(frozen=True)
class Conversion:
    name: str
    files: ModelFiles
    # None for the model as it was given.
    request: ConvertRequest | None = None

    @property
    def graphs(self) -> list[Path]:
        return files_to_read(self.files.parts) or [self.files.model]

    @property
    def size(self) -> int:
        return sum(f.stat().st_size for graph in self.graphs for f in files_of(graph))


class Converter:
    """Each form's files go in a new folder within `scratch`."""

    def __init__(self, original: Conversion, scratch: Path, for_openvino: bool) -> None:
        self._original = original
        self._for_openvino = for_openvino
        self._folders = (scratch / str(number) for number in itertools.count())

    def request(
        self, change: Change, calibration: Sequence[Tensors] = ()
    ) -> ConvertRequest:
        files = self._original.graphs
        return ConvertRequest(change, files, calibration, (), self._for_openvino)

    async def make(self, name: str, request: ConvertRequest) -> Conversion:
        folder = next(self._folders)
        files = self._original.files
        await _convert(request, folder)
        graphs = tuple(folder / GRAPHS / file.name for file in request.files)
        files = replace(files, model=graphs[0], parts=graphs if files.parts else ())
        return Conversion(name, files, request)

    async def sensitive_layers(self, calibration: Sequence[Tensors]) -> list[str]:
        request = self.request(Change.SENSITIVITY, calibration)
        return await _convert(request, next(self._folders))


async def _convert(request: ConvertRequest, folder: Path) -> list[str]:
    cancelled = threading.Event()
    (folder / GRAPHS).mkdir(parents=True)
    function = "mlserver_onnx_openvino.conversion.converter:convert"
    work = functools.partial(
        call_in_child, function, request, folder, "the conversion", cancelled
    )
    with progress("converting", functools.partial(status_of_child, folder)):
        return list(await run_detached(work, cancelled=cancelled))
