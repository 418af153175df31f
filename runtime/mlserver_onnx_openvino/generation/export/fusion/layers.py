"""Recognises the attention of each layer, from its cache to its output projection."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from onnx import NodeProto

from ....graph.editor import Editor, NoMatch
from ....graph.fused import RMS_NORM
from ....graph.protos import attribute

_CONTEXT = ("Reshape", ("Transpose", ("MatMul", "weights", "values")))
_SOFTMAX = ("Softmax", ("Add", "a", "b"))
_WEIGHTS = (_SOFTMAX, ("Where", ("IsNaN", "raw"), 0.0, _SOFTMAX))
_SOFT_CAP = ("Mul", ("Tanh", ("Div", "scores", "#divisor")), "#cap")
_JOINED = ("Concat", "past", "new")
_CACHED = (_JOINED, ("Reshape", ("Expand", ("Unsqueeze", _JOINED))))
_HALVES_SWAPPED = ("Concat", ("Neg", ("Slice", "x")), ("Slice", "x"))
_ROTATED = ("Add", ("Mul", "x", "cos"), ("Mul", _HALVES_SWAPPED, "sin"))
_SPLIT_HEADS = [0, 2, 1, 3]
_SWAP_LAST = [0, 1, 3, 2]


class Heads(NamedTuple):
    """The queries, keys or values of the new tokens."""

    # `split` has an axis for the heads, and `flat` is as the projection gave it.
    split: str
    flat: str
    # The norm of each head, and the cosines and sines of a rotary embedding.
    norm: NodeProto | None
    rotary: tuple[str, str] | None


class Layer(NamedTuple):
    queries: Heads
    keys: Heads
    values: Heads
    past: tuple[str, str]
    # The scalars that the scores are multiplied with, and the power of each.
    factors: list[tuple[str, int]]
    soft_cap: float
    mask: str
    result: str


class LayerFinder:
    def __init__(self, editor: Editor, cache_inputs: Collection[str]) -> None:
        self._editor = editor
        self._cache_inputs = cache_inputs
        # What depends on the tokens themselves, and not only on their number.
        self._activations = {"input_ids", *cache_inputs}
        for node in editor.index.nodes:
            if node.op_type != "Shape" and not self._activations.isdisjoint(node.input):
                self._activations.update(node.output)

    def layers(self) -> Iterator[Layer]:
        editor = self._editor
        for node in editor.index.nodes:
            context = node.op_type == "Reshape" and editor.match(
                node.output[0], _CONTEXT
            )
            if context and (softmax := editor.match(context["weights"], *_WEIGHTS)):
                scores = softmax["a"]
                mask = softmax["b"]
                if mask in self._activations:
                    scores, mask = mask, scores
                yield self._layer(scores, mask, context["values"], node.output[0])

    def _layer(self, scores: str, mask: str, values: str, result: str) -> Layer:
        editor = self._editor
        factors = list[tuple[str, int]]()
        cap = 0.0
        if capped := editor.match(scores, _SOFT_CAP):
            scores = capped["scores"]
            cap = editor.scalar(capped["#cap"]) or 0.0
            factors += [(capped["#divisor"], -1), (capped["#cap"], 1)]
        product = editor.match(self._unscaled(scores, factors), ("MatMul", "q", "k"))
        transposed = product and editor.match(
            self._unscaled(product["k"], factors), ("Transpose", "keys")
        )
        if not (product and transposed and self._order(transposed) == _SWAP_LAST):
            raise NoMatch("its attention's scores have another form")
        past_keys, keys = self._cached(transposed["keys"])
        past_values, new_values = self._cached(values)
        queries = self._heads(self._unscaled(product["q"], factors))
        if (
            queries.rotary != keys.rotary
            or new_values.rotary
            or mask in self._activations
        ):
            raise NoMatch("its attention takes positions in another way")
        past = past_keys, past_values
        return Layer(queries, keys, new_values, past, factors, cap, mask, result)

    def _unscaled(self, name: str, factors: list[tuple[str, int]]) -> str:
        while captures := self._editor.match(
            name, ("Mul", "a", "b"), ("Div", "a", "b")
        ):
            name = captures["a"]
            factor = captures["b"]
            if factor in self._activations and "Mul" in captures:
                name, factor = factor, name
            if factor in self._activations:
                raise NoMatch("its attention is scaled by its own values")
            factors.append((factor, 1 if "Mul" in captures else -1))
        return name

    def _cached(self, name: str) -> tuple[str, Heads]:
        captures = self._editor.match(name, *_CACHED)
        if not captures or captures["past"] not in self._cache_inputs:
            raise NoMatch("its attention does not read the cache directly")
        return captures["past"], self._heads(captures["new"])

    def _heads(self, split: str) -> Heads:
        editor = self._editor
        name = split
        rotary = None
        norm = None
        partly = ("Concat", _ROTATED, ("Slice", "whole"))
        if captures := editor.match(name, _ROTATED, partly):
            name = captures.get("whole", captures["x"])
            rotary = self._table(captures["cos"]), self._table(captures["sin"])
        for steps in (("Transpose", "x"), ("Reshape", "x")):
            if normed := editor.match(name, (RMS_NORM, "x")):
                name = normed["x"]
                norm = editor.index.producers[normed[RMS_NORM]]
            captures = editor.match(name, steps)
            if not captures or (
                "Transpose" in captures and self._order(captures) != _SPLIT_HEADS
            ):
                raise NoMatch("its attention's heads have another form")
            name = captures["x"]
        return Heads(split, name, norm, rotary)

    def _table(self, name: str) -> str:
        """Each layer adds an axis to the table that all of them share."""
        captures = self._editor.match(name, ("Unsqueeze", "table"))
        return captures["table"] if captures else name

    def _order(self, captures: dict[str, str]) -> list[int]:
        return list(
            attribute(self._editor.index.producers[captures["Transpose"]], "perm", ())
        )
