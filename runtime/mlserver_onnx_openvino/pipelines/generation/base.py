"""What the server knows of `text_generation` even without its libraries."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.tensors import Tensors, TensorSpec
from ...scheduling.generation.jobs import SequenceSpec
from ..common import BuiltIn
from .parameters import KNOWN


class Generator(BuiltIn, abc.ABC):
    """Instead of `preprocess`, it turns a request into sequences to generate.

    Its methods block, and may be called from several threads at once.
    """

    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (
        TensorSpec("text_output", "BYTES", (-1,)),
        TensorSpec("finish_reason", "BYTES", (-1,)),
    )
    parameters = KNOWN
    # The budget of all caches together, from `load` on.
    cache_bytes: int
    # What the log should say of the model.
    warnings: Sequence[str] = ()

    @abc.abstractmethod
    def from_texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[SequenceSpec]: ...

    @abc.abstractmethod
    def from_tokens(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[SequenceSpec]:
        """The inputs are those of `token_tensors`."""
