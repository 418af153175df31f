"""Gathers the files that one model on the hub needs."""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.errors import LoadError
from ...graph.storage import files_of
from .export import exported
from .original import original_of, sentence_files
from .repository import Repository
from .selection import choose_graphs, companions, export_sources, matching

# For each name in the model's folder, the file in the cache that it stands for.
Files = dict[str, Path]
# A graph could otherwise bring settings or code along, as its external data.
_NO_WEIGHTS = (".json", ".pbtxt", ".env", ".py", ".pyc", ".pyd", ".so")


def download(
    name: str, revision: str | None = None, graph_files: Sequence[str] = ()
) -> Files:
    with _explained(name):
        repository = Repository(name, revision)
        graphs = choose_graphs(repository.names, graph_files)
        folder = posixpath.dirname(graphs[0]) if graphs else "."
        others = companions(repository.names, folder)
        cards = matching(repository.names, ["README.md"]) if graphs else []
        if graphs:
            snapshot = repository.fetch([*graphs, *others.values(), *cards])
            files = _with_data(repository, snapshot, graphs)
        elif matching(repository.names, ["*.safetensors"]):
            sources = export_sources(repository.names)
            snapshot = repository.fetch(list(others.values()))
            export = exported(name, snapshot, lambda: repository.fetch(sources))
            files = {path.name: path for path in export.iterdir() if path.is_file()}
        else:
            raise LoadError(
                "it has neither an ONNX file nor safetensors. Look on the hub for an "
                "ONNX conversion of it"
            )
        files |= {name: snapshot / source for name, source in others.items()}
        card = snapshot / cards[0] if cards else None
        original = original_of(name, files, repository.names, card)
    if original:
        with _explained(f"{original}, from which {name} was converted"):
            files = sentence_files(original) | files
    return files


def _with_data(repository: Repository, snapshot: Path, graphs: Sequence[str]) -> Files:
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
    if missing := [name for name in names if name not in repository.names]:
        raise LoadError(f"it lacks {missing[0]!r}, which holds a graph's weights")
    repository.fetch(names)
    return files


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    # The client's errors and those of its HTTP library share no base.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise LoadError(f"cannot pull {what}: {cause:.600}") from None
