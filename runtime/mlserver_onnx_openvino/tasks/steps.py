"""The steps of a `MultiStepTask`, and how several chains of sequences share them."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from ..core.messages import Reply
from ..generation.spec import SequenceSpec

_Result = TypeVar("_Result")
# A step yields sequences, and is sent the tokens of each. During other long work it
# yields None, so that other requests get a turn. A `Reply` is a part of a stream.
Steps = Generator[list[SequenceSpec] | Reply | None, list[list[int]], _Result]
# A chain yields one sequence at a time, and is sent its tokens.
Chain = Generator[SequenceSpec, list[int], _Result]


def side_by_side(chains: Sequence[Chain[_Result]]) -> Steps[list[_Result]]:
    """Each step has the next sequence of every chain that has not ended."""
    results: dict[int, _Result] = {}
    specs = {index: next(chain) for index, chain in enumerate(chains)}
    while specs:
        answers = yield list(specs.values())
        for index, tokens in zip(list(specs), answers, strict=True):
            try:
                specs[index] = chains[index].send(tokens)
            except StopIteration as end:
                results[index] = end.value
                del specs[index]
    return [results[index] for index in range(len(chains))]


def alone(chain: Chain[_Result]) -> Steps[_Result]:
    (result,) = yield from side_by_side([chain])
    return result
