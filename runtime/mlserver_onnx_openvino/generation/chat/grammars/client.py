"""The model's side of the processes in `worker.py`."""

import itertools
import json
import os
import socket
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ....config.hub.tokenizer import FastVocabulary, Vocabulary
from ....core.errors import InvalidRequest, RequestError, Unavailable
from ....core.processes import start_child
from ....core.tensors import Array
from ...sampling_params import LogitsProcessor, SamplingParams
from . import limits
from .rules import GrammarSpec

_TOO_COMPLEX = (
    "the schema is too complex: it is nested too deeply, or takes over "
    f"{limits.COMPILE_SECONDS} s to compile, {limits.SECONDS_PER_TOKEN} s a "
    f"token or {limits.MEMORY_BYTES >> 20} MiB"
)
# For each byte of a mask, the highest score that each of its eight tokens may keep.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


class Grammar:
    """One request's compiled grammar. Its process ends at `close`.

    One thread at a time may use it, and any thread may close it.
    """

    def __init__(self, own_end: socket.socket) -> None:
        self._connection = Connection(own_end.detach())
        self._lock = threading.Lock()
        self._is_closed = False
        self._numbers = itertools.count()
        # The sequences whose matchers the process can drop.
        self._ended = deque[int]()

    def compile(self, spec: GrammarSpec) -> None:
        self._call("compile", spec)

    def follow(self, params: SamplingParams, prompt_length: int) -> LogitsProcessor:
        """Makes the processor for one sequence. This is a `ProcessorFactory`."""
        start = prompt_length
        if params.forced_first is not None:
            start += 1
        end_tokens = params.end_tokens
        number = next(self._numbers)
        known = start

        def process(tokens: Sequence[int], scores: Array) -> None:
            nonlocal known
            if len(tokens) < start:
                return
            ended = [self._ended.popleft() for _ in range(len(self._ended))]
            bitmask, may_end = self._call(
                "advance", number, list(tokens[known:]), ended
            )
            known = len(tokens)
            if bitmask is None:
                ceilings = np.full_like(scores, -np.inf)
            else:
                packed = np.frombuffer(bitmask, np.uint8)
                ceilings = _CEILINGS.take(packed, 0).ravel()[: len(scores)]
            # The library knows only one end token, which need not be the request's.
            ceilings[list(end_tokens)] = np.inf if may_end else -np.inf
            np.minimum(scores, ceilings, out=scores)

        weakref.finalize(process, self._ended.append, number)
        return process

    def validate(self, text: str, tool: str | None = None) -> None:
        """Checks a finished answer, or the arguments of a call of that tool."""
        self._call("validate", tool, text)

    def close(self) -> None:
        """This never waits. If a call is under way, that closes the socket."""
        self._is_closed = True
        if self._lock.acquire(blocking=False):
            self._connection.close()
            self._lock.release()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            with self._lock:
                self._connection.send((method, arguments))
                result = self._connection.recv()
        except (EOFError, OSError):
            raise InvalidRequest(_TOO_COMPLEX) from None
        finally:
            if self._is_closed:
                self.close()
        if isinstance(result, RequestError):
            raise result
        return result


class GrammarCompiler:
    """Any thread may use it. The first grammar starts the process that forks."""

    _control: socket.socket

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        """`size` is that of the logits."""
        self._vocabulary = vocabulary
        self._size = max(size, vocabulary.size)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        # Why no grammar can be compiled for this model.
        self._problem: str | None = None

    def compile(self, spec: GrammarSpec) -> Grammar:
        if len(json.dumps([spec.schema, spec.tools])) > limits.MAX_CHARACTERS:
            raise InvalidRequest(
                f"the schemas have over {limits.MAX_CHARACTERS} characters together"
            )
        own_end, other_end = socket.socketpair()
        with own_end, other_end:
            self._fork(other_end)
            grammar = Grammar(own_end)
        grammar.compile(spec)
        return grammar

    def _fork(self, end: socket.socket) -> None:
        with self._lock:
            if self._process and not self._problem:
                try:
                    socket.send_fds(self._control, [b"."], [end.fileno()])
                    return
                except OSError:
                    pass  # The process was lost, so we start another.
            try:
                self._problem = self._problem or self._start()
                if self._problem:
                    raise InvalidRequest(
                        f"the model cannot keep to a schema, as {self._problem}"
                    )
                socket.send_fds(self._control, [b"."], [end.fileno()])
            except (EOFError, OSError):
                raise Unavailable(
                    "the process that compiles schemas was lost"
                ) from None

    def _start(self) -> str | None:
        """Returns why the tokenizer cannot be used, if so."""
        if not isinstance(self._vocabulary, FastVocabulary):
            return "it has no tokenizer.json"
        if self._process:
            _stop(self._process, self._control)
        self._control, other_end = socket.socketpair()
        with other_end:
            self._process = start_child(
                f"{__package__}.worker",
                str(other_end.fileno()),
                pass_fds=[other_end.fileno()],
                stderr=subprocess.DEVNULL,
            )
        weakref.finalize(self, _stop, self._process, self._control)
        with Connection(os.dup(self._control.fileno())) as setup:
            setup.send((self._vocabulary.tokenizer.to_str(), self._size))
            problem: str | None = setup.recv()
        return problem


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()
