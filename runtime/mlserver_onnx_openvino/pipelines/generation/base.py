"""What the server knows of `text_generation` even without its libraries."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.tensors import Tensors, TensorSpec
from ...scheduling.generation.jobs import SequenceSpec
from ..common import BuiltIn


class Generator(BuiltIn, abc.ABC):
    """Instead of `preprocess`, it turns a request into sequences to generate.

    Its methods block, and may be called from several threads at once.
    """

    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (TensorSpec("text_output", "BYTES", (-1,)),)
    # The budget of all caches together, from `load` on.
    cache_bytes: int
    # What the log should say of the model.
    warnings: Sequence[str] = ()

    @abc.abstractmethod
    def from_texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> list[SequenceSpec]: ...

    @abc.abstractmethod
    def from_tokens(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> list[SequenceSpec]:
        """The inputs are those of `token_tensors`."""
