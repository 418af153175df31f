"""sentence-transformers' files: modules, pooling, prompts and length."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, RootModel

from ...core.errors import LoadError
from .folder import HubFile, find, parse

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last_token"]

# Each pooling has its name in the file, and the flag that older files have instead. If
# there are several, their vectors are joined in this order.
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted_mean": ("weightedmean", "weightedmean_tokens"),
    "last_token": ("lasttoken", "lasttoken"),
}
_ENCODERS = "bert roberta distilbert camembert albert xlm-roberta xlnet"
_ENCODER_FILES = [f"sentence_{name}_config.json" for name in _ENCODERS.split()]
# Each of these changes the tokens that the model gets.
_UNSUPPORTED_ENCODER_KEYS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("tokenizer_args", "processor_kwargs"),
)


class _Module(HubFile):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Returns the class's name, if it is one of the library's own."""
        is_built_in = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_built_in else self.type


class _PoolingFile(HubFile):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class Encoder(HubFile):
    """`sentence_bert_config.json`."""

    max_seq_length: Annotated[int, Field(ge=1)] | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = Field(default_factory=dict)


class Wrapper(HubFile):
    """`config_sentence_transformers.json`."""

    model_type: str = ""
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, Field(ge=1)] | None = None
    activation_fn: str | None = None


@dataclass(frozen=True)
class Modules:
    """The modules that follow the transformer. None means that no file says."""

    pooling: tuple[Pooling, ...] | None = None
    include_prompt: bool = True
    normalize: bool | None = None
    # The first module that only the graph itself could apply, such as Dense.
    unsupported: str | None = None


def read_encoder(folders: Sequence[Path]) -> Encoder:
    path = find(folders, *_ENCODER_FILES)
    encoder = parse(Encoder, path)
    unsupported = [
        key for key in _UNSUPPORTED_ENCODER_KEYS if (encoder.model_extra or {}).get(key)
    ]
    if unsupported or "message" in encoder.modality_config:
        what = unsupported[0] if unsupported else "a chat template"
        raise LoadError(f"{path} sets {what}, which this runtime cannot apply")
    return encoder


def read_wrapper(folders: Sequence[Path]) -> Wrapper:
    path = find(folders, "config_sentence_transformers.json")
    wrapper = parse(Wrapper, path)
    if wrapper.default_prompt_name not in (None, *wrapper.prompts):
        raise LoadError(f"{path}: default_prompt_name is none of its prompts")
    return wrapper


def read_modules(folders: Sequence[Path]) -> Modules:
    if (path := find(folders, "modules.json")) is None:
        # A folder may have been copied without the list, but with this.
        return Modules(*_read_pooling(find(folders, "1_Pooling/config.json")))
    modules = parse(RootModel[list[_Module]], path).root
    # Dropout does nothing at inference.
    kinds = [module.kind for module in modules if module.kind != "Dropout"]
    expected = ["Transformer", "Pooling", *["Normalize"] * len(kinds)]
    unsupported = next(
        (a for a, b in zip(kinds, expected, strict=False) if a != b), None
    )
    pooling = next((module for module in modules if module.kind == "Pooling"), None)
    file = path.parent / pooling.path / "config.json" if pooling else None
    return Modules(*_read_pooling(file), kinds[-1:] == ["Normalize"], unsupported)


def _read_pooling(path: Path | None) -> tuple[tuple[Pooling, ...] | None, bool]:
    if path is None:
        return None, True
    file = parse(_PoolingFile, path)
    if (mode := file.pooling_mode) is None:
        flags = file.model_extra or {}
        active = [
            p for p, (_, f) in _POOLINGS.items() if flags.get(f"pooling_mode_{f}")
        ]
        # The library's default is the mean, unless that is switched off too.
        if not active and flags.get("pooling_mode_mean_tokens", True):
            active = ["mean"]
        return tuple(active) or None, file.include_prompt
    names = [mode] if isinstance(mode, str) else mode
    poolings = {name: pooling for pooling, (name, _) in _POOLINGS.items()}
    if not names or not set(names) <= set(poolings):
        raise LoadError(
            f"{path}: expected a pooling_mode among {list(poolings)}, got {mode!r}"
        )
    return tuple(poolings[name] for name in names), file.include_prompt
