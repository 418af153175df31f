"""Which of a repository's files decide a model's answers."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from ...config.exports import files_to_read
from ...config.files import TOOL_TEMPLATE, choose_among
from ...core.errors import LoadError
from ...core.tensors import listed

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
_MARIAN_FILES = ("source.spm", "vocab.json", "target_vocab.json")
# Where a folder has its own file of the first name, the others are not taken from a
# folder above it, as those describe that folder's model.
_FOLLOWERS = {
    "config.json": ("labels.txt",),
    "tokenizer.json": ("special_tokens_map.json", "added_tokens.json", *_MARIAN_FILES),
}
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


def companions(names: Collection[str], graph_folder: str = ".") -> dict[str, str]:
    """Returns the repository's file for each name in the model's folder.

    They come from the graph's folder and from those above it, and the nearest wins.
    """
    start = PurePosixPath(graph_folder)
    files: dict[str, str] = {}
    for folder in [*reversed(start.parents), start]:
        prefix = "".join(f"{part}/" for part in folder.parts)
        inside = [
            name.removeprefix(prefix) for name in names if name.startswith(prefix)
        ]
        patterns = [*_FILES, *_MARIAN_FILES] if "source.spm" in inside else _FILES
        nearer = matching(inside, patterns)
        # By convention, the folder `onnx` has the same model as the one above it.
        if folder.name != "onnx":
            for leader in _FOLLOWERS.keys() & nearer:
                for follower in _FOLLOWERS[leader]:
                    files.pop(follower, None)
        files |= {name: prefix + name for name in nearer}
    return files


def export_sources(names: Collection[str]) -> list[str]:
    module_weights = "[0-9]_*/model.safetensors"
    return matching(names, [*_FILES, *_MARIAN_FILES, *_TO_EXPORT, module_weights])


def choose_graphs(names: Collection[str], graph_files: Sequence[str]) -> list[str]:
    """Returns one graph or the parts of one export, or nothing if there is none."""
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if graph_files:
        named = [
            next((g for g in (w, f"onnx/{w}") if g in graphs), w) for w in graph_files
        ]
        if missing := [name for name in named if name not in graphs]:
            raise LoadError(
                f"--file: expected one of {listed(graphs)}, got {missing[0]!r}"
            )
        if len({Path(name).parent for name in named}) > 1:
            raise LoadError("--file: expected the parts of one model, in one folder")
        return named
    if not graphs:
        return []
    chosen = _default_graphs(list(map(Path, graphs)))
    if not chosen:
        raise LoadError(
            f"it has several models, {listed(graphs)}: pick one with --file"
        )
    return [file.as_posix() for file in files_to_read(chosen)]


def _default_graphs(graphs: list[Path]) -> tuple[Path, ...]:
    """Returns the graphs that their names show to be the repository's model."""
    folders = {graph.parent for graph in graphs}
    usual = graphs
    if len(folders) > 1:
        # The root's file stands for one of the same name in `onnx`.
        by_name = {
            graph.name: graph
            for folder in (Path("onnx"), Path())
            for graph in graphs
            if graph.parent == folder
        }
        usual = list(by_name.values())
    try:
        chosen = choose_among(usual) if usual else ()
    except LoadError:
        return ()
    if len({graph.parent for graph in chosen}) > 1:
        return ()
    has_usual_name = len(chosen) > 1 or any(g.name == "model.onnx" for g in chosen)
    has_other_models = len(usual) < len(graphs) and not folders <= {
        Path(),
        Path("onnx"),
    }
    return chosen if has_usual_name or not has_other_models else ()
