"""Marks log records with their request's id, and keeps structured logs valid JSON."""

import functools
import json
import logging
from typing import Any

from mlserver.context import model_name_var, model_version_var
from mlserver.errors import ModelNotFound
from mlserver.logging import ModelLoggerFormatter

from ..core.logs import MAX_ID_LENGTH, printable, request_id
from ..model_store.failures import LoadFailure
from .patching import around


@functools.cache
def install() -> None:
    make_plain = logging.getLogRecordFactory()

    def make_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_plain(*arguments, **keywords)
        if _is_failed_load(record):
            record.exc_info = None
        if (identifier := request_id.get()) is not None:
            _mark(record, f"[request id: {printable(identifier[:MAX_ID_LENGTH])}] ")
        return record

    logging.setLogRecordFactory(make_record)
    around(ModelLoggerFormatter, "format")(_format)


def last_line(error: Exception) -> str:
    if isinstance(error, LoadFailure):
        return error.in_full
    return printable(f"{type(error).__name__}: {error}")


def _is_failed_load(record: logging.LogRecord) -> bool:
    """Whoever asked for the load reports its message, and a traceback adds nothing."""
    error = record.exc_info[1] if record.exc_info else None
    # After a failed load, MLServer asks its workers to unload what they never had.
    is_aftermath = isinstance(error, ModelNotFound) and "Unload" in str(record.msg)
    return isinstance(error, LoadFailure) or is_aftermath


def _mark(record: logging.LogRecord, mark: str) -> None:
    if record.name == "uvicorn.access" and isinstance(record.args, tuple):
        # Its formatter builds the line from the arguments alone.
        record.args = (f"{mark}{record.args[0]}", *record.args[1:])
        return
    try:
        message = record.getMessage()
    except (TypeError, ValueError, KeyError):
        return  # The handler reports a faulty call, as it would without us.
    record.msg = mark + message.replace("\n", f"\n{mark}")
    record.args = None


def _format(
    original: Any, formatter: ModelLoggerFormatter, record: logging.LogRecord
) -> Any:
    """The original pastes the message between quotes, whatever it holds."""
    if not formatter.use_structured_logging:
        return original(formatter, record)
    entry = {
        "time": formatter.formatTime(record),
        "name": record.name,
        "level": record.levelname,
        "message": record.getMessage(),
    }
    optional = {
        "model_name": model_name_var.get(""),
        "model_version": model_version_var.get(""),
        "exception": record.exc_info and formatter.formatException(record.exc_info),
    }
    return json.dumps(entry | {key: text for key, text in optional.items() if text})
