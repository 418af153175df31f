"""The facts about a model that a task's `detect` uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.hub.model_config import Config, read_config
from ..config.hub.sentence import read_wrapper
from ..core.errors import LoadError
from ..core.tensors import Signature


@dataclass(frozen=True)
class ModelMetadata:
    folders: Sequence[Path]
    graph: Signature
    config: Config
    # This is false if a file is broken. The graph then decides, and its task reports
    # the file.
    is_readable: bool = True
    # This is sentence-transformers' name for the type of model.
    model_type: str = ""

    @classmethod
    def read(cls, folders: Sequence[Path], graph: Signature) -> "ModelMetadata":
        try:
            config = read_config(folders)
            wrapper = read_wrapper(folders)
        except LoadError:
            return cls(folders, graph, Config(), is_readable=False)
        return cls(folders, graph, config, model_type=wrapper.model_type)

    @property
    def outputs(self) -> dict[str, list[int]]:
        """The shape of each output, by its name."""
        return {spec.name: list(spec.shape or ()) for spec in self.graph.outputs}

    @property
    def takes_only_text(self) -> bool:
        names = self.graph.input_names
        others = ("decoder_", "encoder_", "pixel_")
        return "input_ids" in names and not any(n.startswith(others) for n in names)

    @property
    def scores_texts(self) -> bool:
        is_declared = self.config.is_for("ForSequenceClassification")
        has_rows = len(self.outputs.get("logits", ())) == 2
        return (
            self.takes_only_text and has_rows and (is_declared or not self.is_readable)
        )
