"""Gets a model's files through Hugging Face's own client, and so through its cache."""

import contextlib
import glob
import json
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from ...config.files import other_weights
from ...config.hub.folder import read_json
from ...config.hub.model_config import read_config
from ...core.errors import LoadError
from ...core.paths import within
from ...verification.graph.storage import files_of
from .export import assets_of, exported
from .selection import (
    HUB_NAME,
    SENTENCE_FILES,
    choose_graphs,
    companions,
    export_sources,
    matching,
)

# For each name in the model's folder, the file in the cache that it stands for.
Files = dict[str, Path]
# A graph could otherwise bring settings or code along, as its external data.
_NO_WEIGHTS = (".json", ".pbtxt", ".env", ".py", ".pyc", ".pyd", ".so")


class _Repository:
    """Offline, it has the files that it had when it was last pulled.

    One that only another program has put in the cache has the files that are there.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._name, self._revision = name, revision
        listing = assets_of(name) / f"{urllib.parse.quote(revision or 'main', '')}.json"
        if not constants.HF_HUB_OFFLINE:
            self.names = hub.list_repo_files(name, revision=revision)
            with contextlib.suppress(OSError):
                listing.parent.mkdir(parents=True, exist_ok=True)
                listing.write_text(json.dumps(self.names))
        elif listing.exists():
            self.names = read_json(listing)
        else:
            snapshot = self._snapshot(["config.json"])
            found = (path for path in snapshot.rglob("*") if path.is_file())
            self.names = [path.relative_to(snapshot).as_posix() for path in found]

    def fetch(self, names: Sequence[str]) -> Path:
        """The snapshot's folder, with at least these files."""
        snapshot = self._snapshot(names)
        for name in names:
            if not within(snapshot, name, "the file").exists():
                raise LoadError(f"{name!r} is not in the cache: pull it once online")
        return snapshot

    def _snapshot(self, names: Sequence[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(
            hub.snapshot_download(
                self._name, revision=self._revision, allow_patterns=patterns
            )
        )


def download(
    name: str, revision: str | None = None, wanted: Sequence[str] = ()
) -> Files:
    with _explained(name):
        repository = _Repository(name, revision)
        graphs, others = (
            choose_graphs(repository.names, wanted),
            companions(repository.names),
        )
        if graphs:
            card = matching(repository.names, ["README.md"])
            snapshot = repository.fetch([*graphs, *others, *card])
            files = _with_data(repository, snapshot, graphs)
        elif matching(repository.names, ["*.safetensors"]):
            sources = export_sources(repository.names)
            snapshot = repository.fetch(others)
            folder = exported(name, snapshot, lambda: repository.fetch(sources))
            files = {path.name: path for path in folder.iterdir() if path.is_file()}
        else:
            raise LoadError("it has neither an ONNX file nor safetensors")
        files |= {other: snapshot / other for other in others}
        source = _source_of(snapshot, repository.names)
    if source and source != name:
        with _explained(f"{source}, from which {name} was converted"):
            original = _Repository(source)
            if own := matching(original.names, SENTENCE_FILES):
                snapshot = original.fetch(own)
                files = {other: snapshot / other for other in own} | files
    return files


def _with_data(repository: _Repository, snapshot: Path, graphs: Sequence[str]) -> Files:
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


def _source_of(snapshot: Path, names: Sequence[str]) -> str | None:
    """The original of a converted embedder, if that may say how to pool.

    A repository with weights of its own names the model that it was trained from
    instead, whose pooling need not be its own.
    """
    config = read_config([snapshot])
    has_head = any("For" in name or "Head" in name for name in config.architectures)
    is_text = "tokenizer.json" in names
    if has_head or not is_text or "modules.json" in names or other_weights(names):
        return None
    path = snapshot / "README.md"
    text = path.read_text("utf-8", "replace") if path.exists() else "---\n{}\n---\n"
    card = hub.RepoCard(text, ignore_metadata_errors=True).data
    if card.get("base_model_relation") not in (None, "quantized"):
        return None
    match card.get("base_model") or (config.model_extra or {}).get("_name_or_path"):
        case str(source) | [str(source)] if HUB_NAME.fullmatch(source):
            return source
    return None


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (
        Exception
    ) as error:  # The client's errors and its HTTP library's share no base.
        cause = " ".join(str(error).split())
        raise LoadError(f"cannot pull {what}: {cause:.600}") from None
