"""The errors of loading and of requests. Each request error has its HTTP status."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator


class LoadError(Exception):
    """A model cannot be served. The message says why, and what to do."""


class RequestError(Exception):
    """A request got no answer.

    `detail` reaches the caller but never the log, so it may quote tensor data.
    `trace` reaches the log but never the caller.
    """

    status = 500
    reason = "internal"
    # OpenAI's routes give this code, where their name for the error is not our
    # `reason`.
    code: str | None = None

    def __init__(self, message: str, detail: str = "", trace: str = "") -> None:
        super().__init__(message, detail, trace)
        self.message = message
        self.detail = detail
        self.trace = trace

    def __str__(self) -> str:
        return f"{self.message}, {self.detail}" if self.detail else self.message

    def as_text(self) -> str:
        """Returns the message for JSON, which cannot hold a lone surrogate from a
        request.
        """
        return str(self).encode(errors="replace").decode()

    def within(self, place: str) -> "RequestError":
        """Returns a copy whose message starts with `place`, such as an input's name."""
        return self.rebuilt(f"{place}: {self.message}")

    def rebuilt(self, message: str) -> "RequestError":
        """Returns a copy with a new message and no traceback, as one of our classes."""
        # A pipeline's own subclass may have any constructor, and only the process that
        # loaded the pipeline can import it.
        error_type = type(self)
        if error_type.__module__ != __name__:
            error_type = next(
                base for base in error_type.__mro__ if base.__module__ == __name__
            )
        error: RequestError = error_type(message, self.detail, self.trace)
        return error


class InvalidRequest(RequestError):
    """The request is the caller's mistake. Raise this from a pipeline to answer 400."""

    status = 400
    reason = "invalid"


class TextTooLong(InvalidRequest):
    code = "context_length_exceeded"


class UnsupportedEncoding(InvalidRequest):
    status = 415


class Unauthenticated(RequestError):
    status = 401
    reason = "unauthenticated"


class NotFound(RequestError):
    status = 404
    reason = "not_found"
    code = "model_not_found"


class TooLarge(RequestError):
    status = 413
    reason = "too_large"


class Overloaded(RequestError):
    status = 429
    reason = "queue_full"


class Abandoned(RequestError):
    """The caller hung up, or its deadline passed. Only the log and metrics see it."""

    status = 499
    reason = "abandoned"

    @classmethod
    def by_caller(cls) -> "Abandoned":
        return cls("the caller hung up or fell silent, or its deadline passed")


class Unavailable(RequestError):
    status = 503
    reason = "unavailable"


class TimedOut(Unavailable):
    reason = "timeout"

    @classmethod
    def in_queue(cls) -> "TimedOut":
        return cls("the request waited for longer than the model's `timeout`")


class RunTooLong(Unavailable):
    reason = "run_too_long"


class OutOfMemory(Unavailable):
    reason = "out_of_memory"


REASONS = tuple(
    kind.reason
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, RequestError)
)


def as_request_error(error: BaseException, culprit: str = "the server") -> RequestError:
    """Convert any exception to one that can be sent as a reply, logged and pickled."""
    if isinstance(error, RequestError) and not error.__traceback__:
        return error  # It was converted before, or was never raised.
    # The traceback's frames would keep the request's tensors alive until the next GC.
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, RequestError):
        return error.rebuilt(error.message)
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{culprit} ran out of memory")
    return RequestError(
        f"{culprit} failed with {type(error).__name__}; the log has the traceback",
        trace="".join(traceback.format_exception(error)),
    )


@contextlib.contextmanager
def panics_as_errors() -> Iterator[None]:
    """Turns a panic in a Rust library into an `Exception`, which our handlers catch."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ == "PanicException":
            raise RuntimeError(f"a library panicked: {error}") from error
        raise


def unknown_key(place: str, key: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(key[:80].lower(), names, n=1)
    advice = (
        f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(names)}"
    )
    return f"{place}: unknown key {key!r:.80}. {advice}"


def install_advice(extra: str) -> str:
    """Says how to install an extra.

    The package is not on an index, so it names a path.
    """
    return (
        f"install the extra `{extra}`, with `pip install '.[{extra}]'` in the checkout"
    )
