"""Expressions over sizes and indices, written in Python and evaluated by the graph."""

from collections.abc import Sequence
from typing import Any, Union

from onnx import TensorProto

from ...graph.editing import Additions

_INT64 = TensorProto.INT64
_END = 2**63 - 1
_INTEGER_COMPARISONS_FROM = 9
_SLICE_INPUTS_FROM = 10

Operand = Union["Term", int, Sequence[int]]


class Term:
    """A vector of INT64 or BOOL in a graph. Each operation on it adds nodes.

    A single number is a vector of one, so it broadcasts against any other.
    """

    # Beyond any real size, and small enough for a product with one not to overflow.
    LARGE = 2**24

    def __init__(self, add: Additions, name: str) -> None:
        self._add = add
        self.name = name

    @classmethod
    def shape(cls, add: Additions, tensor: str) -> "Term":
        return cls(add, add.op("Shape", tensor))

    @classmethod
    def values(cls, add: Additions, tensor: str) -> "Term":
        flat = add.op("Reshape", add.cast(tensor, _INT64), add.constant([-1], _INT64))
        return cls(add, flat)

    @classmethod
    def of(cls, add: Additions, value: Operand) -> "Term":
        if isinstance(value, Term):
            return value
        return cls(
            add, add.constant([value] if isinstance(value, int) else value, _INT64)
        )

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> "Term":
        names = [Term.of(self._add, other).name for other in others]
        name = self._add.op(op_type, self.name, *names, **attributes)
        return Term(self._add, name)

    def _order(self, op_type: str, other: Operand) -> "Term":
        if self._add.opset >= _INTEGER_COMPARISONS_FROM:
            return self.apply(op_type, other)
        left, right = (
            term.apply("Cast", to=TensorProto.FLOAT)
            for term in (self, Term.of(self._add, other))
        )
        return left.apply(op_type, right)

    def __add__(self, other: Operand) -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Term":
        return self.apply("Mul", other)

    def __floordiv__(self, other: Operand) -> "Term":
        """Rounds towards zero. The divisor must be positive, or the process dies."""
        return self.apply("Div", other)

    def __lt__(self, other: Operand) -> "Term":
        return self._order("Less", other)

    def __gt__(self, other: Operand) -> "Term":
        return self._order("Greater", other)

    def __ge__(self, other: Operand) -> "Term":
        return ~(self < other)

    def __and__(self, other: "Term") -> "Term":
        return self.apply("And", other)

    def __or__(self, other: "Term") -> "Term":
        return self.apply("Or", other)

    def __invert__(self) -> "Term":
        return self.apply("Not")

    def __getitem__(self, where: Operand | slice) -> "Term":
        if not isinstance(where, slice):
            return self.apply("Gather", where)
        start = where.start or 0
        stop = _END if where.stop is None else where.stop
        if self._add.opset < _SLICE_INPUTS_FROM:
            return self.apply("Slice", starts=[start], ends=[stop])
        return self.apply("Slice", start, stop)

    def equals(self, other: Operand) -> "Term":
        return self.apply("Equal", other)

    def differs(self, other: Operand) -> "Term":
        """Returns whether any element differs."""
        return (~self.equals(other)).any()

    def as_number(self) -> "Term":
        """One for true, and zero for false."""
        return self.apply("Cast", to=_INT64)

    def at_least(self, least: int) -> "Term":
        below = (self < least).as_number()
        return self - self * below + below * least

    def joined(self, *others: Operand) -> "Term":
        return self.apply("Concat", *others, axis=0)

    def halves(self) -> tuple["Term", "Term"]:
        rows = self.apply("Reshape", [2, -1])
        return rows[0].apply("Reshape", -1), rows[1].apply("Reshape", -1)

    def length(self) -> "Term":
        return self.apply("Shape")

    def product(self) -> "Term":
        return self.joined(1).apply("ReduceProd")

    def any(self) -> "Term":
        return self.as_number().joined(0).apply("ReduceSum") > 0
