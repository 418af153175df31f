"""`text_to_text`: text in and out, around a graph that holds its own decoding loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.errors import InvalidRequest, LoadError
from ..core.parameters import flag, whole_number
from ..core.settings import Count, Options, parse_options, unknown_key
from ..core.tensors import Array, Tensors, TensorSpec
from .common import BuiltIn, choose_output
from .hub.config import read_config
from .tokens import Tokens, decoded, other_inputs

# Short texts are padded, so the size limit does not bound their tensors.
_MOST_TEXTS = 1024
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


class _Options(Options):
    prefix: str = ""
    max_length: Count | None = None
    # The most that a request may ask for: a run cannot be interrupted.
    max_tokens_limit: Count = 1024
    # Input name to parameter name, and parameter name to its value when absent.
    parameters: dict[str, str] | None = None
    defaults: dict[str, bool | int | float] | None = None
    output: str | None = None


class TextToText(BuiltIn):
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)

    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        options = self._options
        self._tokens = Tokens(self, read_config(self.folders), options.max_length)
        self.max_length = self._tokens.max_length
        self._output = choose_output(self.graph_outputs, options.output).name
        self._controls = other_inputs(self.graph_inputs)
        names = [spec.name for spec in self._controls]
        for name in options.parameters or {}:
            if name not in names:
                raise LoadError(unknown_key("pipeline.parameters", name, names))
        self._keys = _USUAL | (options.parameters or {})
        self._defaults = _DEFAULTS | (options.defaults or {})
        self._can_pad = any(
            s.name in (*_LENGTH_INPUTS, "attention_mask") for s in self.graph_inputs
        )

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        limit = self._options.max_tokens_limit
        if whole_number(parameters, "max_tokens", 1) > limit:
            raise InvalidRequest(
                f"parameter 'max_tokens' is over the limit of {limit} "
                "(the pipeline's max_tokens_limit)"
            )
        tokens, given = self._tokens, decoded(inputs["text_input"], "text_input")
        fewest, most = (1, _MOST_TEXTS) if tokens.rows < 0 else (tokens.rows,) * 2
        if not fewest <= len(given) <= most:
            raise InvalidRequest(
                f"input 'text_input': expected {fewest} to {most} texts, "
                f"got {len(given)}"
            )
        found = tokens.tokenise([self._options.prefix + text for text in given])
        may_cut = flag(parameters, "truncate", True)
        texts = [tokens.assemble([ids], may_cut) for ids in found]
        tensors, lengths = tokens.collate(texts), [len(text.ids) for text in texts]
        if len(set(lengths)) > 1 and not self._can_pad:
            raise InvalidRequest(
                "input 'text_input': this graph cannot mask padding; send one text"
            )
        for spec in self._controls:
            shape = [max(size, 1) for size in spec.shape or ()]
            if spec.shape and spec.shape[0] == -1:
                shape[0] = len(texts)
            if spec.name in _LENGTH_INPUTS:
                tensors[spec.name] = np.array(lengths, spec.dtype).reshape(shape)
            else:
                tensors[spec.name] = np.full(shape, self._value(spec, parameters))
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
        ids = outputs[self._output]
        rows = ids[:, 0] if ids.ndim == 3 else np.atleast_2d(ids)  # The best beam.
        lengths = outputs.get("output_length", np.full(len(rows), rows.shape[1]))
        texts = [
            self._tokens.decode(row[:length].tolist())
            for row, length in zip(
                rows, lengths.reshape(len(rows), -1)[:, 0], strict=True
            )
        ]
        return {"text_output": np.array(texts, object)}
