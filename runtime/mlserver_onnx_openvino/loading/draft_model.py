"""Finds and verifies the small model that guesses a generator's tokens."""

from collections.abc import Sequence
from pathlib import Path

from ..config.files import ModelFiles
from ..config.hub.model_config import read_config
from ..config.settings import ModelOptions
from ..core.errors import LoadError
from ..core.threads import run_detached
from ..engine.tuning import Tuning
from ..generation.speculation.speculator import allows_speculation
from .cache import VerificationCache
from .memory import file_bytes, require_memory
from .verified import VerifiedModel

_SETTING = "pipeline.draft_model"


async def add_draft_model(
    verified: VerifiedModel,
    options: ModelOptions,
    tuning: Tuning,
    cache: VerificationCache | None,
) -> None:
    """Gives `verified` the draft model that its options name, if any."""
    pipeline = options.pipeline or {}
    location = pipeline.get("draft_model")
    generation = verified.generation
    # The task reports a value of the wrong type, and a model that does not generate.
    if not (location and isinstance(location, str) and generation):
        return
    if pipeline.get("speculation") is False:
        return
    try:
        if not allows_speculation(generation.layout):
            raise LoadError(
                "the model itself cannot check guesses. That needs a model without an "
                "encoder, in f32 or with our native operators"
            )
        files = await run_detached(lambda: _checked_files(location, verified))
        name = f"{verified.name}'s draft"
        draft = await VerifiedModel.make(
            name, files, ModelOptions(), tuning, cache=cache
        )
        verified.draft = draft
        if not (draft.generation and draft.generation.layout.takes_chunks):
            raise LoadError(f"{location} is no language model without an encoder")
    except LoadError as error:
        raise LoadError(f"{_SETTING}: {error}") from None


def _checked_files(location: str, verified: VerifiedModel) -> ModelFiles:
    folders = verified.files.folders
    path = next((f / location for f in folders if (f / location).exists()), None)
    if path is None:
        raise LoadError(
            f"{location} does not exist. Expected a folder, as `pull` writes it"
        )
    files = ModelFiles.locate(path)
    _require_same_tokens(folders, files.folders)
    # Neither model is open yet, so both must fit into what is free now.
    own_bytes = file_bytes(verified.files)
    require_memory(own_bytes + file_bytes(files), {"The model alone": own_bytes})
    return files


def _require_same_tokens(
    folders: Sequence[Path], draft_folders: Sequence[Path]
) -> None:
    """Either model may have further tokens, and its own names for special ones."""
    # This needs an extra, which other models do without.
    from ..config.hub.tokenizer import read_tokenizer

    own = read_tokenizer(folders, read_config(folders)).vocabulary
    draft = read_tokenizer(draft_folders, read_config(draft_folders)).vocabulary
    special = own.special_tokens.keys() | draft.special_tokens.keys()
    for token in range(min(own.size, draft.size)):
        if token not in special and own.piece(token) != draft.piece(token):
            raise LoadError(
                f"expected the model's own tokenizer, but its token {token} is "
                f"{draft.piece(token)!r}, and the model's is {own.piece(token)!r}"
            )
