"""Runs a batch of texts, and gathers each request's rows."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ..core.errors import RequestError, as_request_error
from ..core.logs import request_id
from ..core.messages import InferResult
from ..core.runs import active_runs
from ..core.tensors import Array, Tensors
from ..engine.runner import Runner
from .texts import Text, TextBatch, TextJob

ROWS = "rows"
TextCompletion = tuple[TextJob, InferResult | RequestError]


class TextModel(Protocol):
    """Both methods are called on the thread of the instance."""

    def collate(self, texts: Sequence[Text]) -> Tensors: ...

    def rows(self, outputs: Tensors, texts: Sequence[Text]) -> Array: ...


class TextRunner:
    """The instances' threads share it."""

    def __init__(self, runner: Runner, model: TextModel) -> None:
        self._runner, self._model, self._lock = runner, model, threading.Lock()

    def run(
        self, instance: int, batch: TextBatch, on_rerun: Callable[[], None]
    ) -> Iterator[list[TextCompletion]]:
        """Yields the requests that a run has finished or failed.

        If the batch fails, its texts run one by one, so a bad one harms no other
        request.
        """
        if len(batch) > 1:
            try:
                completions = self._run(instance, batch)
            except Exception:
                on_rerun()
            else:
                yield completions
                return
        yield from self._run_each(instance, batch)

    def run_series(
        self, instance: int, series: TextBatch
    ) -> Iterator[list[TextCompletion]]:
        """Runs the texts one by one, and yields once, after the last."""
        yield list(itertools.chain.from_iterable(self._run_each(instance, series)))

    def _run_each(
        self, instance: int, batch: TextBatch
    ) -> Iterator[list[TextCompletion]]:
        for job, number in batch:
            if job.future.done():
                continue
            token = request_id.set(job.request_id)
            try:
                completions = self._run(instance, [(job, number)])
            except Exception as error:
                completions = [(job, as_request_error(error))]
            finally:
                request_id.reset(token)
            yield completions

    def rows_of(self, instance: int, texts: Sequence[Text]) -> tuple[Array, bool]:
        """The rows, and whether a guard sent the run to the CPU provider."""
        inputs = self._model.collate(texts)
        run = self._runner.run(instance, inputs, batched=len(texts) > 1)
        return self._model.rows(run.outputs, texts), run.diverted

    def _run(self, instance: int, batch: TextBatch) -> list[TextCompletion]:
        active_runs.begin([job.call for job, _ in batch])
        try:
            rows, diverted = self.rows_of(instance, [job.texts[n] for job, n in batch])
        finally:
            active_runs.end()
        if len(rows) != len(batch):
            raise RequestError(
                f"the graph gave {len(rows)} rows for {len(batch)} texts"
            )
        completions: list[TextCompletion] = []
        with self._lock:
            self._result_of(batch[0][0], rows).batch_rows += (len(batch),)
            for (job, number), row in zip(batch, rows, strict=True):
                self._result_of(job, rows).outputs[ROWS][number] = row
            for job, _ in batch:
                result = self._result_of(job, rows)
                result.diverted |= diverted
                job.finished += 1
                if job.finished == len(job.texts):
                    waited = (job.started_at or job.queued_at) - job.queued_at
                    result.queued_seconds = waited
                    result.run_seconds = time.monotonic() - job.queued_at - waited
                    result.placement = self._runner.placement
                    completions.append((job, result))
        return completions

    def _result_of(self, job: TextJob, rows: Array) -> InferResult:
        if job.result is None:
            empty = np.empty((len(job.texts), *rows.shape[1:]), rows.dtype)
            job.result = InferResult({ROWS: empty}, 0, 0, self._runner.placement)
        return job.result
