"""Gathers the files that one model needs, and converts it if it must."""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...config.exports import files_to_read
from ...config.files import choose_files
from ...config.hub.model_config import read_config
from ...conversion.checkpoint.errors import Unsupported
from ...core.errors import LoadError
from ...graph.storage import files_of
from .conversions import built, quantised
from .export import exported
from .local_folder import LocalFolder
from .original import original_of, sentence_files
from .repository import Repository
from .selection import choose_graphs, companions, matching
from .source import Files, PullRequest, Source

# A graph could otherwise bring settings or code along, as its external data.
_NO_WEIGHTS = (".json", ".pbtxt", ".env", ".py", ".pyc", ".pyd", ".so")


def download(request: PullRequest) -> Files:
    name = request.target
    if path := request.local_path():
        with _explained(f"cannot convert {name}"):
            if path.is_dir():
                return _gather(LocalFolder(path), request, request.graph_files)
            folder = path.parents[1] if path.parent.name == "onnx" else path.parent
            return _gather(
                LocalFolder(folder), request, [str(path.relative_to(folder))]
            )
    with _explained(f"cannot pull {name}"):
        repository = Repository(name, request.revision)
        files = _gather(repository, request, request.graph_files)
        original = original_of(repository, files)
    if original:
        with _explained(f"cannot pull {original}, from which {name} was converted"):
            files = sentence_files(original) | files
    return files


def _gather(source: Source, request: PullRequest, graph_files: Sequence[str]) -> Files:
    has_graphs = bool(graph_files) or any(n.endswith(".onnx") for n in source.names)
    has_checkpoint = bool(matching(source.names, ["*.safetensors"]))
    if not (has_graphs or has_checkpoint):
        raise LoadError(
            "it has neither an ONNX file nor safetensors. Look on the hub for an ONNX "
            "conversion of it"
        )
    # For fewer bits, a checkpoint is the smaller download and the quicker conversion.
    if has_checkpoint and not graph_files and (request.weights or not has_graphs):
        snapshot, others = _fetch_companions(source, ".", request)
        try:
            return _files_in(built(source, snapshot, request)) | others
        except Unsupported as reason:
            if not has_graphs:
                return _from_export(source, snapshot, str(reason), request) | others
    return _from_graphs(source, choose_graphs(source.names, graph_files), request)


def _from_export(
    source: Source, snapshot: Path, reason: str, request: PullRequest
) -> Files:
    export = exported(source, snapshot, reason)
    files = _files_in(export)
    if not request.weights:
        return files
    parts = choose_files(export)
    converted = _files_in(quantised(source, files_to_read(parts), request))
    return {n: file for n, file in files.items() if ".onnx" not in n} | converted


def _from_graphs(source: Source, graphs: Sequence[str], request: PullRequest) -> Files:
    _, others = _fetch_companions(source, posixpath.dirname(graphs[0]), request, graphs)
    snapshot = source.fetch(graphs)
    files = _with_data(source, snapshot, graphs)
    if request.weights:
        files = _files_in(quantised(source, [snapshot / g for g in graphs], request))
    return files | others


def _fetch_companions(
    source: Source, graph_folder: str, request: PullRequest, graphs: Sequence[str] = ()
) -> tuple[Path, Files]:
    """Returns the source's folder, and the files that describe the model."""
    names = companions(source.names, graph_folder)
    # A Piper voice is described by a file that is named after its graph.
    for voice in {f"{graph}.json" for graph in graphs}.intersection(source.names):
        names[posixpath.basename(voice)] = voice
    snapshot = source.fetch(list(names.values()))
    files = {name: snapshot / path for name, path in names.items()}
    if request.weights:
        described = ("config.json", "genai_config.json")
        config = read_config([files[n].parent for n in described if n in files])
        if config.architectures and not (
            config.is_decoder_only or config.is_encoder_decoder
        ):
            raise LoadError(
                "--weights is for models that generate text. For others, `optimize` "
                "tries INT8"
            )
    return snapshot, files


def _files_in(folder: Path) -> Files:
    return {path.name: path for path in folder.iterdir() if path.is_file()}


def _with_data(source: Source, snapshot: Path, graphs: Sequence[str]) -> Files:
    """A graph names the files of its external data, relative to itself."""
    files = {}
    for graph in graphs:
        for file in files_of(snapshot / graph):
            files[file.relative_to((snapshot / graph).parent).as_posix()] = file
    names = [file.relative_to(snapshot).as_posix() for file in files.values()]
    if others := [name for name in names if name.lower().endswith(_NO_WEIGHTS)]:
        raise LoadError(
            f"a graph names {others[0]!r} as its weights, which it cannot be"
        )
    if missing := [name for name in names if name not in source.names]:
        raise LoadError(f"it lacks {missing[0]!r}, which holds a graph's weights")
    source.fetch(names)
    return files


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    # The client's errors and those of its HTTP library share no base.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise LoadError(f"{failure}: {cause:.600}") from None
