"""The processes that run llguidance.

The first holds the tokenizer, and forks one more for each socket that it is sent. That
one answers the calls for one request's grammar, until the socket closes. The kernel
ends it if a call takes too much CPU time or memory.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, grammar_from

from ....core.errors import InvalidRequest, as_request_error
from ....core.processes import become_child
from . import faults, schemas
from .limits import COMPILE_SECONDS, MEMORY_BYTES, SECONDS_PER_TOKEN, STEP_SECONDS
from .rules import CALLERS_GRAMMAR, GrammarSpec, Schema, TextGrammar, write_grammar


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
        named: dict[str | None, Schema] = dict(spec.tools.items())
        if isinstance(spec.schema, dict):
            named[None] = spec.schema
        schemas.prepare(named, spec.loose_tools)
        self._compiled, error = self._matcher(spec)
        if error and spec.loose_tools:
            for name in spec.loose_tools & spec.tools.keys():
                spec.tools[name] = faults.relaxed(spec.tools[name], self._check)
            self._compiled, error = self._matcher(spec)
        strict = {n: each for n, each in named.items() if n not in spec.loose_tools}
        if error:
            raise self._refusal(spec, strict, error)
        self._validators = {n: schemas.Validator(each) for n, each in strict.items()}

    def _matcher(self, spec: GrammarSpec) -> tuple[LLMatcher, str]:
        """Returns a matcher, and the library's error if there is one."""
        grammars = [{"lark_grammar": write_grammar(spec, self._special_ids)}]
        if isinstance(spec.schema, TextGrammar):
            grammars.append(_callers_grammar(spec.schema))
        source = json.dumps({"grammars": grammars})
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        matcher.compute_bitmask()
        return matcher, matcher.get_error() or "; ".join(matcher.get_grammar_warnings())

    def _check(self, schema: Schema) -> str:
        return self._matcher(GrammarSpec(schema))[1]

    def _refusal(
        self, spec: GrammarSpec, named: dict[str | None, Schema], error: str
    ) -> InvalidRequest:
        for name, schema in named.items():
            if place := faults.explain(schema, self._check):
                owner = f" of tool {name!r}" if name else ""
                return InvalidRequest(f"the schema{owner} cannot be enforced: {place}")
        kind = spec.schema.kind if isinstance(spec.schema, TextGrammar) else "schema"
        return InvalidRequest(
            f"the {kind} cannot be enforced: {faults.cause_of(error)}"
        )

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
            cause = faults.cause_of(matcher.get_error())
            raise InvalidRequest(f"the schema is too complex to follow: {cause}")
        return None if matcher.is_stopped() else bitmask, matcher.is_accepting()

    def validate(self, tool: str | None, text: str) -> None:
        if validator := self._validators.get(tool):
            validator.check(text)


def _callers_grammar(grammar: TextGrammar) -> dict[str, str]:
    try:
        source = grammar_from(grammar.kind, grammar.source)
    except ValueError as error:
        raise InvalidRequest(
            f"the {grammar.kind} is malformed", f"because of: {error!s:.300}"
        ) from None
    if source.startswith('{"grammars"'):
        source = json.loads(source)["grammars"][0]["lark_grammar"]
    return {"name": CALLERS_GRAMMAR, "lark_grammar": source}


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
