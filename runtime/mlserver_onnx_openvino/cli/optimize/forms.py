"""The forms of a model that are worth trying, and the making of their files."""

import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...conversion.launcher import GRAPHS, Change, Order, convert
from ...core.files import ModelFiles
from ...core.tensors import Tensors
from ...serving.threads import run_detached
from ...verification.generation.export import files_to_read


@dataclass(frozen=True)
class Form:
    name: str
    files: ModelFiles
    # None for the model as it was given.
    order: Order | None = None

    @property
    def graphs(self) -> list[Path]:
        return files_to_read(self.files.parts) or [self.files.model]


class FormMaker:
    """Each form's files go in a new folder within `scratch`."""

    def __init__(self, original: Form, scratch: Path) -> None:
        self._original = original
        self._folders = (scratch / str(number) for number in itertools.count())

    def order(self, change: Change, calibration: Sequence[Tensors] = ()) -> Order:
        return Order(change, self._original.graphs, calibration)

    async def make(self, name: str, order: Order) -> Form:
        folder, files = next(self._folders), self._original.files
        await _convert(order, folder)
        graphs = tuple(folder / GRAPHS / file.name for file in order.files)
        files = replace(files, model=graphs[0], parts=graphs if files.parts else ())
        return Form(name, files, order)

    async def sensitive_layers(self, calibration: Sequence[Tensors]) -> list[str]:
        order = self.order(Change.SENSITIVITY, calibration)
        return await _convert(order, next(self._folders))


async def _convert(order: Order, folder: Path) -> list[str]:
    cancelled = threading.Event()
    work = functools.partial(convert, order, folder, cancelled)
    return await run_detached(work, cancelled=cancelled)
