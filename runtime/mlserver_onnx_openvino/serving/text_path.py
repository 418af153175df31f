"""The way of a request to a text task: tokenise, run text by text, and reply."""

import sys

import numpy as np

from ..core.errors import RequestError, panics_as_errors
from ..core.logs import logger, printable
from ..core.messages import TOKEN_IDS, InferRequest, InferResult
from ..engine.engine import Engine
from ..engine.runner import SplitBatch
from ..pipelines.text_task import TextTask
from ..scheduling.scheduler import Scheduler
from ..scheduling.text_runs import ROWS, TextRunner
from ..scheduling.texts import Text, TextLimits
from .admission import SMALL_BYTES
from .threads import WorkerThreads

# Less than this takes about as long as the trip to a thread would.
_INLINE_TEXT_BYTES, _INLINE_ROWS = 1024, 8
# A padded text's row may differ by this share of its largest value.
_PADDING_TOLERANCE = 2e-3
_SAMPLE = "The old bridge over the river was rebuilt in 2 years."


async def run_text_task(
    task: TextTask, request: InferRequest, scheduler: Scheduler, threads: WorkerThreads
) -> InferResult:
    groups, texts = task.texts(request.inputs, request.parameters), list[Text]()
    if _is_short(request):
        with panics_as_errors():
            texts = [text for group in groups for text in group]
    else:
        while group := await threads.start_by(request.deadline, next, groups, None):
            texts += group
    tokens = sum(len(text.ids) for text in texts)
    if (
        request.hold
        and (size := sum(t.ids.nbytes + t.types.nbytes for t in texts)) > SMALL_BYTES
    ):
        request.hold(size)
    result = await scheduler.run_texts(request.id, texts, request.deadline)
    rows, result.tokens = result.outputs[ROWS], tokens
    if len(rows) <= _INLINE_ROWS:
        result.outputs = task.reply(rows, request.parameters)
    else:
        result.outputs = await threads.run(task.reply, rows, request.parameters)
    return result


def find_text_limits(
    name: str, task: TextTask, engine: Engine, tokens: int
) -> TextLimits:
    """Texts share runs only as far as that leaves their results alone. This blocks."""
    plan, rows = engine.plan, engine.max_batch_size or sys.maxsize
    if reason := plan.unbatched_reason:
        logger.warning("model %r runs each text alone, as %s", name, printable(reason))
        rows = 1
    pads = task.tokens.width < 0 and rows > 1 and _padding_is_hidden(task, engine)
    if rows > 1 and task.tokens.width < 0 and not pads:
        logger.warning(
            "model %r runs only texts of equal length together, as padding changes its "
            "results",
            name,
        )
    return TextLimits(tokens, rows, pads, task.tokens.width)


def _padding_is_hidden(task: TextTask, engine: Engine) -> bool:
    (ids,) = task.tokens.tokenise([_SAMPLE])
    short, long = (task.tokens.assemble([part]) for part in (ids[:1], ids * 3))
    runner = TextRunner(engine.runner, task)
    try:
        (alone,), _ = runner.rows_of(0, [short])
        (padded, _), _ = runner.rows_of(0, [short, long])
    except (RequestError, SplitBatch):
        return False
    return bool(
        np.abs(alone - padded).max() <= _PADDING_TOLERANCE * np.abs(alone).max()
    )


def _is_short(request: InferRequest) -> bool:
    arrays = request.inputs.values()
    return (
        TOKEN_IDS not in request.parameters
        and sum(array.size for array in arrays) <= _INLINE_ROWS
        and sum(len(text) for array in arrays for text in array) <= _INLINE_TEXT_BYTES
    )
