"""The names that Optimum and onnx-community give to an export's files and tensors."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import LoadError
from ..core.tensors import listed

ENCODER = "encoder_model"
DECODER = "decoder_model"
CACHED_DECODER = "decoder_with_past_model"
MERGED_DECODER = "decoder_model_merged"
_ROLES = (ENCODER, MERGED_DECODER, DECODER, CACHED_DECODER)
# This follows a graph's name in the name of a quantised or optimised variant.
_VARIANT = re.compile(
    r"[_.-](quant(ized)?|optimized|O[1-4]|b?fp?16|q?u?int[48]|q[248](f16)?|bnb4)(_\w+)?"
)
EMBEDDING_OUTPUTS = frozenset(
    {"sentence_embedding", "token_embeddings", "last_hidden_state"}
)
# Without this prefix, a cache input and its output have the same name.
CACHE_PREFIX = re.compile(r"(past|present)(_key_values?)?(?=[._]|$)")


class CannotGenerate(LoadError):
    """The message is only the cause. `explained` adds what to do about it."""

    def explained(self, model_type: str = "", kind: str | None = None) -> LoadError:
        """`kind` is that of a model which no export would make a generator of ours."""
        if kind:
            return LoadError(
                f"this model is for {kind}, a task that this runtime does not have. To "
                "serve one of its graphs as tensors, point parameters.uri at that file"
            )
        tasks = (
            "automatic-speech-recognition-with-past FOLDER`"
            if model_type == "whisper"
            else "text-generation-with-past FOLDER`, or with `--task "
            "text2text-generation-with-past` if it has an encoder"
        )
        return LoadError(
            f"cannot generate text with this export, as {self}. Export the model with "
            f"`optimum-cli export onnx --model NAME --task {tasks}"
        )


def is_cache(tensor: str) -> bool:
    return bool(CACHE_PREFIX.match(tensor))


def role_of(file: Path) -> str | None:
    """Returns which of an export's graphs the file is, in whatever variant."""
    return next((role for role in _ROLES if file.stem.startswith(role)), None)


def files_to_read(parts: tuple[Path, ...]) -> list[Path]:
    """Skips a merged decoder if the two separate ones exist, as it only copies them."""
    roles = set(map(role_of, parts))
    unused = set[str]()
    if roles >= {DECODER, CACHED_DECODER}:
        unused = {MERGED_DECODER}
    elif MERGED_DECODER in roles:
        unused = {DECODER, CACHED_DECODER}
    return [part for part in parts if role_of(part) not in unused]


def plain_variant(files: Sequence[Path]) -> Path | None:
    """The file of which all the others are variants, if there is one."""
    plain = min(files, key=lambda file: len(file.stem))
    others = (file.stem.removeprefix(plain.stem) for file in files if file != plain)
    return plain if all(map(_VARIANT.fullmatch, others)) else None


def export_parts(files: Sequence[Path]) -> tuple[Path, ...]:
    """Returns the ONNX files that make one model together, if any do."""
    by_role = {role: [f for f in files if role_of(f) == role] for role in _ROLES}
    by_role = {role: group for role, group in by_role.items() if group}
    if len(by_role) < 2 or any(file.name == "model.onnx" for file in files):
        return ()
    plain = {r: [f for f in group if f.stem == r] for r, group in by_role.items()}
    has_encoder = bool(plain.get(ENCODER)) or ENCODER not in by_role
    if has_encoder and any(group for role, group in plain.items() if role != ENCODER):
        return tuple(file for group in plain.values() for file in group)
    parts = [plain[role] or group for role, group in by_role.items()]
    if any(len(group) > 1 for group in parts):
        raise LoadError(
            f"{files[0].parent} holds several variants of an export and no plain one, "
            f"{listed(f.name for group in parts for f in group)}: keep one of them"
        )
    return tuple(file for (file,) in parts)
