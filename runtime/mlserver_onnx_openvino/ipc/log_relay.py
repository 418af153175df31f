"""Has the server write the log records of its child processes, in its own format."""

import logging
from collections.abc import Callable

from ..core.logs import request_id

# A record has the logger's name, the level, the message, its arguments and the
# request's id.
Record = tuple[str, int, str, tuple[object, ...], str | None]


class RelayHandler(logging.Handler):
    """The child's log handler. `send` is called from the thread that logs."""

    def __init__(self, send: Callable[[Record], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # The access log's formatter builds its line from the arguments.
            if record.name == "uvicorn.access" and isinstance(record.args, tuple):
                message = record.msg
                arguments = record.args
            else:
                message = "%s"
                arguments = (self.format(record),)
            self._send(
                (record.name, record.levelno, message, arguments, request_id.get())
            )
        except Exception:
            self.handleError(record)


def levels() -> dict[str, int]:
    """Returns the level of each logger that has one, to pass to a child process."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {
        x.name: x.level for x in loggers if isinstance(x, logging.Logger) and x.level
    }


def write_record(record: Record) -> None:
    """Writes a child's record to the server's log."""
    name, level, message, arguments, identifier = record
    token = request_id.set(identifier)
    logging.getLogger(name).log(level, message, *arguments)
    request_id.reset(token)
