"""Which of a repository's files decide a model's answers."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ...config.files import TOOL_TEMPLATE, choose_among
from ...core.errors import LoadError
from ...core.tensors import listed
from ...generation.verification.export import files_to_read

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# sentence-transformers' own, which say how to pool and where to cut.
SENTENCE_FILES = (
    *("modules.json", "[0-9]_*/config.json", "sentence_*_config.json"),
    "config_sentence_transformers.json",
)
# None of these is code or a pickle, and our settings are not among them.
_FILES = (
    *("config.json", "generation_config.json", "genai_config.json", "labels.txt"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "preprocessor_config.json", *SENTENCE_FILES),
    *("chat_template.jinja", "chat_template.json", TOOL_TEMPLATE),
)
_OF_MARIAN = ("source.spm", "vocab.json", "target_vocab.json")
# What Optimum reads besides, to export a model.
_TO_EXPORT = ("*.safetensors", "*.safetensors.index.json", "*.spm", "*.model", "*.txt")


def matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Unlike in `fnmatch`, a star stays within one folder."""
    return [
        name
        for name in names
        if any(
            fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
            for pattern in patterns
        )
    ]


def companions(names: Collection[str]) -> list[str]:
    return matching(names, [*_FILES, *_OF_MARIAN * ("source.spm" in names)])


def export_sources(names: Collection[str]) -> list[str]:
    of_modules = "[0-9]_*/model.safetensors"
    return matching(names, [*_FILES, *_OF_MARIAN, *_TO_EXPORT, of_modules])


def choose_graphs(names: Collection[str], wanted: Sequence[str]) -> list[str]:
    """One graph, or the parts of one export. None if there is no ONNX file."""
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if wanted:
        found = [next((g for g in (w, f"onnx/{w}") if g in graphs), w) for w in wanted]
        if missing := [name for name in found if name not in graphs]:
            raise LoadError(
                f"--file: expected one of {listed(graphs)}, got {missing[0]!r}"
            )
        return found
    usual = matching(graphs, ["*.onnx"]) or matching(graphs, ["onnx/*.onnx"]) or graphs
    try:
        chosen = choose_among(list(map(Path, usual))) if usual else ()
    except LoadError:
        chosen = ()
    if graphs and not (chosen and len({Path(name).parent for name in usual}) == 1):
        raise LoadError(
            f"it has several models, {listed(graphs)}: pick one with --file"
        )
    return [file.as_posix() for file in files_to_read(chosen)]
