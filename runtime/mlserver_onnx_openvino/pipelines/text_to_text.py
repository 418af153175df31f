"""`text_to_text`: text in and out, around a graph that holds its own decoding loop."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import InvalidRequest, LoadError, RequestError
from ..core.parameters import flag, whole_number
from ..core.settings import Count, parse_options, unknown_key
from ..core.tensors import Array, Tensors, TensorSpec
from ..engine.sessions import Run
from ..scheduling.texts import Text
from .common import LoopTask, choose_output
from .hub.config import read_config
from .hub.generation_config import is_off
from .text_task import TextOptions
from .tokens import Tokens, decoded, other_inputs

# Each text is a whole generation, so the request size limit is no bound here.
_MOST_TEXTS = 1024
# Other requests get their turn after a run of this many.
_TEXTS_A_RUN = 8
_LENGTH_INPUTS = ("sequence_length", "input_lengths")
# The request parameter that usually feeds an input. Any other is fed by its own name.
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
    # The most that a request may ask for: a run cannot be interrupted.
    max_tokens_limit: Count = 1024
    # Input name to parameter name, and parameter name to its value when absent.
    parameters: dict[str, str] | None = None
    defaults: dict[str, bool | int | float] | None = None


class TextToText(LoopTask):
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        options, config = self._options, read_config(self.folders)
        output = choose_output(self.graph_outputs, options.output)
        self._output, self._controls = output.name, other_inputs(self.graph_inputs)
        names = [spec.name for spec in self._controls]
        if output.dtype.kind not in "iu" or any(n.startswith("past") for n in names):
            raise LoadError(
                "text_to_text needs a graph that decodes by itself: with no cache "
                f"as input, and token ids in its output {output.name!r}, which is "
                f"{output.datatype}. For one of Optimum's exports, use text_generation"
            )
        self._tokens = Tokens(self, config, options.max_length)
        self.max_length = self._tokens.max_length
        # Whether the graph's input `max_length` counts the prompt too.
        self._counts_prompt = config.is_decoder_only
        for name in options.parameters or {}:
            if name not in names:
                raise LoadError(unknown_key("pipeline.parameters", name, names))
        self._keys = _USUAL | (options.parameters or {})
        self._defaults = _DEFAULTS | (options.defaults or {})
        self._fed = frozenset(self._keys.get(name, name) for name in names)
        self.parameters = self._fed | {"truncate"}

    def try_graph(self, run: Run) -> None:
        """A decoder-only graph writes its prompt first, and within `max_length`."""
        if self._counts_prompt or "max_length" not in self.plan.signature.input_names:
            return
        with contextlib.suppress(RequestError):
            (text,) = self._texts(np.array([b"One, two"], object), {})
            total = len(text.ids) + 1
            outputs = run(self._fill([text], {self._keys["max_length"]: total}))
            written = self._rows(outputs)[0]
            is_echoed = written[: len(text.ids)] == text.ids.tolist()
            self._counts_prompt = is_echoed and len(written) <= total

    def groups(self, inputs: Tensors, parameters: Mapping[str, Any]) -> list[list[int]]:
        """Nothing says on which side a graph wants padding, so texts get none."""
        given, rows = inputs["text_input"], self._tokens.rows
        fewest, most = (1, _MOST_TEXTS) if rows < 0 else (rows, rows)
        if not fewest <= len(given) <= most:
            raise InvalidRequest(
                f"input 'text_input': expected {fewest} to {most} texts, "
                f"got {len(given)}"
            )
        self._refuse_unfed(parameters)
        by_length: dict[int, list[int]] = {}
        for index, text in enumerate(self._texts(given, parameters)):
            by_length.setdefault(len(text.ids), []).append(index)
        size = _TEXTS_A_RUN if rows < 0 else rows
        return [
            group[start : start + size]
            for group in by_length.values()
            for start in range(0, len(group), size)
        ]

    def _refuse_unfed(self, parameters: Mapping[str, Any]) -> None:
        """The usual parameters may feed no input only if they ask for nothing."""
        neutral: dict[str, Any] = {"bad_words": "", "stop_words": ""}
        if parameters.get("top_k") != 1 and parameters.get("temperature") != 0:
            neutral |= {"top_k": 1, "top_p": 1, "temperature": 1}
        for key in sorted(neutral.keys() - self._fed):
            if not is_off(parameters.get(key), neutral[key]):
                raise InvalidRequest(
                    f"parameter {key!r} feeds no input of the graph: leave it out"
                )

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        limit = self._options.max_tokens_limit
        if whole_number(parameters, "max_tokens", 1) > limit:
            raise InvalidRequest(
                f"parameter 'max_tokens' is over the limit of {limit} "
                "(the pipeline's max_tokens_limit)"
            )
        return self._fill(self._texts(inputs["text_input"], parameters), parameters)

    def _texts(self, given: Array, parameters: Mapping[str, Any]) -> list[Text]:
        prefixed = [self._options.prefix + t for t in decoded(given, "text_input")]
        may_cut = flag(parameters, "truncate", self._options.truncate)
        pairs = zip(self._tokens.tokenise(prefixed), prefixed, strict=True)
        return [self._tokens.assemble([ids], may_cut, [text]) for ids, text in pairs]

    def _fill(self, texts: list[Text], parameters: Mapping[str, Any]) -> Tensors:
        """The graph's inputs, for texts of one length."""
        tensors, length = self._tokens.collate(texts), len(texts[0].ids)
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

    def postprocess(
        self, outputs: Tensors, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Tensors:
        # A graph that takes no length makes its usual one, which may be too long.
        most = (
            0
            if "max_tokens" in self._fed
            else whole_number(parameters, "max_tokens", 0)
        )
        texts = [
            self._tokens.decode(row[: most or None]) for row in self._rows(outputs)
        ]
        return {"text_output": np.array(texts, object)}

    def _rows(self, outputs: Tensors) -> list[list[int]]:
        ids = outputs[self._output]
        rows = ids[:, 0] if ids.ndim == 3 else np.atleast_2d(ids)  # The best beam.
        lengths = outputs.get("output_length", np.full(len(rows), rows.shape[1]))
        pairs = zip(rows, lengths.reshape(len(rows), -1)[:, 0], strict=True)
        return [row[:length].tolist() for row, length in pairs]
