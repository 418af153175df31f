"""`text_to_text`: text in and out, around a graph that holds its own decoding loop."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import PositiveInt

from ..config.hub.generation_config import is_off
from ..config.hub.model_config import read_config
from ..config.settings import Count
from ..core.errors import InvalidRequest, LoadError, RequestError, unknown_key
from ..core.messages import InferRequest
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec
from ..engine.engine import Engine
from ..scheduling.tokens import Text
from .agreement import SAME_TEXT
from .base import GraphTask, TaskModel, choose_output
from .support.text_task import TextOptions, TextParameters

# Each text is a whole generation, so the limit on a request's size is not enough here.
_MAX_TEXTS = 1024
# Other requests get a turn after each run of this many texts.
_TEXTS_PER_RUN = 8
_LENGTH_INPUTS = ("sequence_length", "input_lengths")
# This maps an input to the request parameter that usually feeds it. Any other input is
# fed by the parameter of its own name.
_USUAL = {
    "max_output_len": "max_tokens",
    "request_output_len": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
}
_DEFAULTS = {"max_tokens": 64, "top_k": 1, "top_p": 1.0, "temperature": 1.0}


class _Options(TextOptions):
    prefix: str = ""
    # A run cannot be interrupted, so a request may ask for at most this many tokens.
    max_tokens_limit: Count = 1024
    # `parameters` maps an input to its parameter. `defaults` has the values of absent
    # parameters.
    parameters: dict[str, str] | None = None
    defaults: dict[str, bool | int | float] | None = None


class _Parameters(TextParameters):
    max_tokens: PositiveInt | None = None


class _Group(NamedTuple):
    """Texts of one length, with their rows in the request."""

    rows: list[int]
    texts: list[Text]
    parameters: Mapping[str, Any]


class TextToText(GraphTask):
    name = "text_to_text"
    options_type = _Options
    parameters_type = _Parameters
    measure = SAME_TEXT
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)

    def __init__(self, options: _Options, model: TaskModel) -> None:

        from .support.tokens import Tokens, other_inputs

        self._options = options
        config = read_config(model.folders)
        output = choose_output(model, options.output)
        self._output = output.name
        self._controls = other_inputs(model.plan.signature.inputs)
        names = [spec.name for spec in self._controls]
        if output.dtype.kind not in "iu" or any(n.startswith("past") for n in names):
            raise LoadError(
                "text_to_text needs a graph that decodes by itself: with no cache "
                f"as input, and token ids in its output {output.name!r}, which is "
                f"{output.datatype}. For one of Optimum's exports, use text_generation"
            )
        self._tokens = Tokens(model, config, options.max_length)
        self.max_length = self._tokens.max_length
        # Whether the graph's input `max_length` counts the prompt too.
        self._counts_prompt = config.is_decoder_only
        for name in options.parameters or {}:
            if name not in names:
                raise LoadError(unknown_key("pipeline.parameters", name, names))
        self._keys = _USUAL | (options.parameters or {})
        self._defaults = _DEFAULTS | (options.defaults or {})
        self._fed = frozenset(self._keys.get(name, name) for name in names)

    @property
    def parameter_names(self) -> frozenset[str]:
        return self._fed | {"truncate"}

    def prepare(self, engine: Engine) -> None:
        """Finds out whether the graph repeats its prompt, and counts that in
        `max_length`.
        """
        if self._counts_prompt or "max_length" not in engine.plan.signature.input_names:
            return
        with contextlib.suppress(RequestError):
            (text,) = self._texts(["One, two"], self._options.truncate)
            total = len(text.ids) + 1
            group = _Group([0], [text], {self._keys["max_length"]: total})
            outputs = engine.runner.run(0, self.collate([group])).outputs
            written = self._rows(outputs)[0]
            is_echoed = written[: len(text.ids)] == text.ids.tolist()
            self._counts_prompt = is_echoed and len(written) <= total

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> Iterator[_Group]:
        """Groups texts by length, as nothing says on which side the graph expects
        padding.
        """
        inputs = request.inputs["text_input"]
        rows = self._tokens.rows
        min_texts, max_texts = (1, _MAX_TEXTS) if rows < 0 else (rows, rows)
        if not min_texts <= len(inputs) <= max_texts:
            raise InvalidRequest(
                f"input 'text_input': expected {min_texts} to {max_texts} texts, "
                f"got {len(inputs)}"
            )
        self._refuse_unfed(request.parameters)
        if (parameters.max_tokens or 0) > (limit := self._options.max_tokens_limit):
            raise InvalidRequest(
                f"parameter 'max_tokens' is over the limit of {limit} "
                "(the pipeline's max_tokens_limit)"
            )
        texts = self._texts(decoded(inputs, "text_input"), parameters.truncate)
        by_length: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            by_length.setdefault(len(text.ids), []).append(index)
        size = _TEXTS_PER_RUN if rows < 0 else rows
        for same_length in by_length.values():
            for group in (
                same_length[at : at + size] for at in range(0, len(same_length), size)
            ):
                yield _Group(group, [texts[row] for row in group], request.parameters)

    def _refuse_unfed(self, parameters: Mapping[str, Any]) -> None:
        """Refuses a sampling parameter that feeds no input, unless its value turns it
        off.
        """
        neutral: dict[str, Any] = {"bad_words": "", "stop_words": ""}
        if parameters.get("top_k") != 1 and parameters.get("temperature") != 0:
            neutral |= {"top_k": 1, "top_p": 1, "temperature": 1}
        for key in sorted(neutral.keys() - self._fed):
            if not is_off(parameters.get(key), neutral[key]):
                raise InvalidRequest(
                    f"parameter {key!r} feeds no input of the graph: leave it out"
                )

    def _texts(self, texts: Sequence[str], truncate: bool | None) -> list[Text]:
        prefixed = [self._options.prefix + text for text in texts]
        may_cut = self._options.truncate if truncate is None else truncate
        pairs = zip(self._tokens.tokenise(prefixed), prefixed, strict=True)
        return [self._tokens.assemble([ids], may_cut, [text]) for ids, text in pairs]

    def collate(self, items: Sequence[_Group]) -> Tensors:
        ((_, texts, parameters),) = items
        tensors = self._tokens.collate(texts)
        length = len(texts[0].ids)
        for spec in self._controls:
            shape = [max(size, 1) for size in spec.shape or ()]
            if spec.shape and spec.shape[0] == -1:
                shape[0] = len(tensors["input_ids"])
            if spec.name in _LENGTH_INPUTS:
                tensors[spec.name] = np.full(shape, length, spec.dtype)
            else:
                tensors[spec.name] = np.full(shape, self._value(spec, parameters))
        is_from_max_tokens = self._keys["max_length"] == "max_tokens"
        if "max_length" in tensors and self._counts_prompt and is_from_max_tokens:
            tensors["max_length"] += tensors["input_ids"].shape[1]
        return tensors

    def _value(self, spec: TensorSpec, parameters: Mapping[str, Any]) -> Array:
        key = self._keys.get(spec.name, spec.name)
        value = parameters.get(key)
        value = self._defaults.get(key) if value is None else value
        kinds = {"b": (bool,), "f": (int, float)}.get(spec.dtype.kind, (int,))
        try:
            if type(value) in kinds:
                return np.array(value, spec.dtype)
        except OverflowError:
            pass
        raise InvalidRequest(
            f"parameter {key!r}: expected a {spec.datatype}, got {value!r:.40}"
        )

    def split(
        self, outputs: Tensors, items: Sequence[_Group]
    ) -> list[dict[int, bytes]]:
        ((rows, _, parameters),) = items
        written = self._rows(outputs)
        if len(written) < len(rows):
            raise RequestError(
                f"the graph gave {len(written)} rows for {len(rows)} texts"
            )
        # A graph without an input for the length generates its default length, which
        # may be too long.
        max_tokens = None if "max_tokens" in self._fed else parameters.get("max_tokens")
        # A graph with a fixed number of rows was filled up with copies.
        pairs = zip(rows, written, strict=False)
        return [
            {row: self._tokens.decode(ids[:max_tokens]).encode() for row, ids in pairs}
        ]

    def postprocess(
        self,
        results: Sequence[dict[int, bytes]],
        request: InferRequest,
        parameters: _Parameters,
    ) -> Tensors:
        pairs = sorted(pair for result in results for pair in result.items())
        return {"text_output": np.array([text for _, text in pairs], object)}

    def _rows(self, outputs: Tensors) -> list[list[int]]:
        ids = outputs[self._output]
        # Of several beams, the first is the best.
        rows = ids[:, 0] if ids.ndim == 3 else np.atleast_2d(ids)
        lengths = outputs.get("output_length", np.full(len(rows), rows.shape[1]))
        pairs = zip(rows, lengths.reshape(len(rows), -1)[:, 0], strict=True)
        return [row[:length].tolist() for row, length in pairs]


TASK = TextToText
