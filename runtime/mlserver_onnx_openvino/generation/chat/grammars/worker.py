"""The processes that run llguidance.

The first holds the tokenizer, and forks one more for each socket that it is sent. That
one answers the calls for one request's grammar, until the socket closes. The kernel
ends it if a call takes too much CPU time or memory.
"""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ....core.errors import InvalidRequest, as_request_error
from ....core.processes import become_child
from . import schemas
from .limits import COMPILE_SECONDS, MEMORY_BYTES, SECONDS_PER_TOKEN, STEP_SECONDS
from .rules import GrammarSpec, write_grammar

# The library's errors go on with an excerpt of our grammar, which callers never saw.
_EXCERPT = re.compile(r"^at \d+\(\d+\): |\n.*", re.DOTALL)
# By a word of the library's message, where that would not help a caller.
_CAUSES = {
    "coerce_one_of": "the alternatives of a oneOf may overlap: use anyOf",
    "NoExtensionBias": "no text fits it",
}


class _Session:
    """One request's grammar. `client.Grammar` calls its methods by name."""

    def __init__(self, tokenizer: LLTokenizer, special_ids: dict[str, int]) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        # By the number that the client gave each sequence.
        self._matchers: dict[int, LLMatcher] = {}
        # By a tool's name, and under None for the answer's text.
        self._validators: dict[str | None, schemas.Validator] = {}

    def compile(self, spec: GrammarSpec) -> None:
        named: dict[str | None, Any] = dict(spec.tools.items())
        if spec.schema is not None:
            named[None] = spec.schema
        schemas.prepare(list(named.values()))
        grammar = write_grammar(spec, self._special_ids)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            cause = _EXCERPT.sub("", problem)
            cause = next(
                (text for word, text in _CAUSES.items() if word in cause), cause
            )
            raise InvalidRequest(f"the schema cannot be enforced: {cause:.300}")
        self._compiled = matcher
        self._validators = {
            name: schemas.Validator(each) for name, each in named.items()
        }

    def advance(
        self, sequence: int, tokens: list[int], ended: list[int]
    ) -> tuple[bytes | None, bool]:
        """Returns a bit for each allowed token, and whether the text may end."""
        for number in ended:
            self._matchers.pop(number, None)
        if sequence not in self._matchers:
            self._matchers[sequence] = self._compiled.deep_copy()
        matcher = self._matchers[sequence]
        matcher.consume_tokens(tokens)
        bitmask = matcher.compute_bitmask()
        if matcher.is_error():
            cause = _EXCERPT.sub("", matcher.get_error())
            raise InvalidRequest(f"the schema is too complex to follow: {cause:.300}")
        return None if matcher.is_stopped() else bitmask, matcher.is_accepting()

    def validate(self, tool: str | None, text: str) -> None:
        if validator := self._validators.get(tool):
            validator.check(text)


def _serve(connection: Connection, session: _Session) -> None:
    _limit_memory()
    allowance = STEP_SECONDS
    while True:
        method, arguments = connection.recv()
        allowance = min(allowance + SECONDS_PER_TOKEN, STEP_SECONDS)
        # When this timer runs out, its signal ends the process.
        signal.setitimer(
            signal.ITIMER_PROF, COMPILE_SECONDS if method == "compile" else allowance
        )
        try:
            result = getattr(session, method)(*arguments)
        except (MemoryError, RecursionError):
            return
        except Exception as error:
            result = as_request_error(error)
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        if method != "compile":
            allowance = left
        connection.send(result)


def _limit_memory() -> None:
    """Only Linux has this file, and only there does the limit cover mapped memory."""
    with contextlib.suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = pages * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main(control: socket.socket) -> None:
    with Connection(os.dup(control.fileno())) as setup:
        source, size = setup.recv()
        try:
            tokenizer = LLTokenizer(source, size)
        except ValueError as error:
            setup.send(f"its tokenizer cannot spell every text ({error!s:.100})")
            return
        special_ids = {
            token["content"]: token["id"]
            for token in json.loads(source)["added_tokens"]
            if tokenizer.is_special_token(token["id"])
        }
        del source
        setup.send(None)
    # This has the kernel reap the children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                _serve(Connection(descriptors[0]), _Session(tokenizer, special_ids))
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    become_child()
    main(socket.socket(fileno=int(sys.argv[1])))
