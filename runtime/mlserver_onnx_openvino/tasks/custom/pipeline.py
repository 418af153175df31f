"""The class that a user's own pipeline derives from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import LoadError
from ...core.tensors import Tensors, TensorSpec


class Pipeline:
    """Processing before and after a graph.

    Tensors are `dict[str, np.ndarray]`, and a BYTES tensor is an object array of
    `bytes`. Methods are called from several threads at once. Input arrays may be
    read-only. Raise `InvalidRequest` to answer 400; any other exception is a 500.
    """

    #  These are the tensors of requests and of replies. None means the graph's.
    inputs: Sequence[TensorSpec] | None = None
    outputs: Sequence[TensorSpec] | None = None

    #: The graph's own tensors, and the model's folders, nearest first. From `load` on.
    graph_inputs: Sequence[TensorSpec]
    graph_outputs: Sequence[TensorSpec]
    folders: Sequence[Path]

    def __init__(self, **options: Any) -> None:
        """Takes the keys of the `pipeline` setting, other than `type`."""
        self.options = options

    def load(self) -> None:
        """Called once before any request. It may set `inputs` and `outputs`."""

    def preprocess(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Tensors:
        """Turns a request's inputs and parameters into the graph's inputs."""
        return inputs

    def postprocess(
        self, outputs: Tensors, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Tensors:
        """Turns the graph's outputs into the reply's.

        `inputs` came from `preprocess`.
        """
        return outputs

    def file(self, name: str) -> Path:
        """Returns a file that lies beside the model, or beside its version folders."""
        for folder in self.folders:
            if (folder / name).exists():
                return folder / name
        raise LoadError(f"the pipeline needs {name}: put it in {self.folders[0]}")
