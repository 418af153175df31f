"""Runs the CPU provider as the reference, and checks that it can be trusted."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import LoadError
from ..core.tensors import Array, Tensors
from ..engine.plan import ExecutionPlan, Sample
from ..engine.rounding import is_due_to_rounding
from ..engine.sessions import RunFailure, open_cpu
from ..engine.tuning import Tuning
from ..graph import storage
from ..graph.normalise import replace_missing_locales
from .guards.repairs import repair
from .preparation import Prepared

_TIMEOUT_SECONDS = 120
_ORIGINAL_GRAPH = "original.onnx"
# glibc's option for filling all memory that it hands out with a byte's complement.
_M_PERTURB = -6
# As floats, memory then holds about 12 and -97: neither hides in a rounding error.
FILLS = (0xBE, 0x3D)


@contextlib.contextmanager
def memory_filled_with(fill: int) -> Iterator[None]:
    """Has glibc fill new memory with a pattern. Other C libraries cannot do that."""
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    set_option(_M_PERTURB, fill)
    try:
        yield
    finally:
        set_option(_M_PERTURB, 0)


class Reference:
    """A graph on the CPU provider, whose unwritten memory holds a known pattern."""

    def __init__(
        self, path: Path, tuning: Tuning, files: Mapping[str, Array] | None = None
    ) -> None:
        # Without its arena, ONNX Runtime takes each tensor fresh from the C library.
        options = tuning.session.session_options | {"enable_cpu_mem_arena": False}
        config = replace(tuning.session, session_options=options)
        self._session = open_cpu(path, config, tuning.threads, files)
        self.compile_seconds = self._session.compile_seconds

    def __call__(self, inputs: Tensors, fill: int = FILLS[0]) -> Tensors:
        # Generated inputs may keep a loop in the graph from ever ending.
        timer = threading.Timer(_TIMEOUT_SECONDS, self._session.interrupt)
        timer.start()
        try:
            with memory_filled_with(fill):
                return self._session.run(inputs)
        finally:
            timer.cancel()

    def inconsistency(self, plan: ExecutionPlan, sample: Sample) -> str | None:
        """Returns how the answer changes with the other memory pattern, if it does."""
        try:
            again = self(sample.inputs, FILLS[1])
        except RunFailure as failure:
            return None if plan.tolerance.random_outputs else f"one fails: {failure}"
        strict = replace(plan.tolerance, relative=1e-3, overall=False)
        varying = plan.tolerance.random_outputs
        fixed = {name: a for name, a in sample.outputs.items() if name not in varying}
        return strict.disagreement(fixed, again)


class Original:
    """The user's own file on the CPU provider, to check our graphs against."""

    def __init__(
        self, path: Path, prepared: Prepared, folder: Path, tuning: Tuning
    ) -> None:
        if not prepared.is_repaired:
            with contextlib.suppress(RunFailure):
                self._run = Reference(path, tuning)
                return
        # A copy gets around ONNX Runtime's known faults, and nothing else. Among them
        # is that it refuses weights behind a link, as a hub's cache has them.
        model = storage.read(path)
        replace_missing_locales(model)
        if prepared.is_repaired:
            repair(model)
        storage.save(model, folder / _ORIGINAL_GRAPH)
        self._files: dict[str, Array] = {
            name: np.memmap(path.parent / name, mode="r")
            for name in prepared.external_files
        }
        try:
            self._run = Reference(folder / _ORIGINAL_GRAPH, tuning, self._files)
        finally:
            (folder / _ORIGINAL_GRAPH).unlink()

    def require_agreement(self, plan: ExecutionPlan, samples: Sequence[Sample]) -> None:
        """Only give it inputs that our graph accepted: it has no guards."""
        failures: list[RunFailure] = []
        for sample in samples:
            try:
                difference = self._difference(plan, sample)
            except RunFailure as failure:
                # Our graph accepts a little more, such as a name for unequal
                # dimensions.
                failures.append(failure)
                continue
            if difference:
                raise LoadError(
                    "the graph that we prepared for serving does not compute what the "
                    f"file does: {difference}. This is a fault of this runtime"
                )
        if len(failures) == len(samples):
            plan.warnings.append(
                "the graph that we prepared could not be compared with the file, which "
                f"fails on every generated request: {failures[0]}"
            )

    def _difference(self, plan: ExecutionPlan, sample: Sample) -> str | None:
        def run(inputs: Tensors, fill: int = FILLS[1]) -> Tensors:
            outputs = self._run(inputs, fill)
            for name, labels in plan.labels.items():
                outputs[name] = _as_columns(outputs[name], labels)
            return {name: outputs[name] for name in sample.outputs}

        tolerance = plan.tolerance
        expected = run(sample.inputs)
        difference = tolerance.disagreement(expected, sample.outputs)
        if not difference:
            return None
        # Where the file leaves memory unwritten, our graph has the right value.
        if tolerance.disagreement(expected, run(sample.inputs, FILLS[0])):
            return None
        outputs = (expected, sample.outputs)
        floats = plan.guards.data_floats
        if is_due_to_rounding(tolerance, run, sample.inputs, floats, outputs):
            return None
        return difference


def _as_columns(maps: Array, labels: Sequence[str]) -> Array:
    """Converts a ZipMap's output to the tensor that we serve in its place."""
    rows = [{str(label): value for label, value in row.items()} for row in maps]
    return np.array([[row[label] for label in labels] for row in rows], np.float32)
