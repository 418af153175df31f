"""Finds the original of a converted embedder, whose files may say how to pool."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub as hub

from ...config.files import other_weights
from ...config.hub.model_config import read_config
from .repository import NotCached, Repository, is_refusal
from .selection import HUB_NAME, SENTENCE_FILES, matching

_CARD = "README.md"
# What a conversion's name may have besides that of its original.
_FORMAT_WORDS = re.compile(
    r"onnx|ort|js|quant(ized)?|optimized|static|dynamic|o[1-4]|b?fp?(16|32)|q?u?int[48]|q[48]?"
)


def original_of(repository: Repository, files: Mapping[str, Path]) -> str | None:
    """`files` are those that were taken from the repository.

    A fine-tuned model names its base in the same way, and may pool otherwise. So the
    card has to call this one quantised, or the two names have to be the same.
    """
    if "config.json" not in files or "tokenizer.json" not in files:
        return None
    config = read_config([files["config.json"].parent])
    has_head = any("For" in each or "Head" in each for each in config.architectures)
    if has_head or "modules.json" in files or other_weights(repository.names):
        return None
    name = repository.name
    text = "---\n{}\n---\n"
    if _CARD in repository.names:
        text = (repository.fetch([_CARD]) / _CARD).read_text("utf-8", "replace")
    facts = hub.RepoCard(text, ignore_metadata_errors=True).data
    match facts.get("base_model") or (config.model_extra or {}).get("_name_or_path"):
        case str(base) | [str(base)] if HUB_NAME.fullmatch(base) and base != name:
            if relation := facts.get("base_model_relation"):
                return base if relation == "quantized" else None
            return base if _words_of(base) == _words_of(name) else None
    return None


def _words_of(name: str) -> list[str]:
    words = re.split(r"[-_.]+", name.partition("/")[2].lower())
    return [word for word in words if not _FORMAT_WORDS.fullmatch(word)]


def sentence_files(original: str) -> dict[str, Path]:
    """Returns no files if the original is gated. A load then asks for what it needs."""
    try:
        repository = Repository(original)
        names = matching(repository.names, SENTENCE_FILES)
        snapshot = repository.fetch(names) if names else Path()
    except Exception as error:
        if not (isinstance(error, NotCached) or is_refusal(error)):
            raise
        print(
            f"the original, {original}, is gated, private or not in the cache. Its "
            "pooling, length and prompts are not used",
            file=sys.stderr,
        )
        return {}
    return {name: snapshot / name for name in names}
