"""Which of a repository's files decide a model's answers."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from ...config.files import TOOL_TEMPLATE, choose_among
from ...core.errors import LoadError
from ...core.tensors import listed
from ...generation.export.verification.export import files_to_read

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
# Where a folder has its own file of the first name, the others are not taken from a
# folder above it, as those describe that folder's model.
_FOLLOWERS = {
    "config.json": ("labels.txt",),
    "tokenizer.json": ("special_tokens_map.json", "added_tokens.json", *_OF_MARIAN),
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
    """The repository's file for each name in the model's folder.

    They come from the graph's folder and from those above it, and the nearest wins.
    """
    own = PurePosixPath(graph_folder)
    files: dict[str, str] = {}
    for folder in [*reversed(own.parents), own]:
        prefix = "".join(f"{part}/" for part in folder.parts)
        inside = [
            name.removeprefix(prefix) for name in names if name.startswith(prefix)
        ]
        patterns = [*_FILES, *_OF_MARIAN] if "source.spm" in inside else _FILES
        nearer = matching(inside, patterns)
        # By convention, the folder `onnx` has the same model as the one above it.
        for leader in _FOLLOWERS.keys() & nearer if folder.name != "onnx" else ():
            for follower in _FOLLOWERS[leader]:
                files.pop(follower, None)
        files |= {name: prefix + name for name in nearer}
    return files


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
        if len({Path(name).parent for name in found}) > 1:
            raise LoadError("--file: expected the parts of one model, in one folder")
        return found
    if not graphs:
        return []
    chosen = _default_graphs(list(map(Path, graphs)))
    if not chosen:
        raise LoadError(
            f"it has several models, {listed(graphs)}: pick one with --file"
        )
    return [file.as_posix() for file in files_to_read(chosen)]


def _default_graphs(graphs: list[Path]) -> tuple[Path, ...]:
    """Those that the names show to be the repository's own model, if any."""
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
