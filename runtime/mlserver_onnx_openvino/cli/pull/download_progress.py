"""Reads how far a download is from the hub's cache.

The client's own bars would fill a terminal with several for each call, even when every
file is already there.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile

from ...core.progress import Status, readable_size


def download_status(repository: str, files: Sequence[RepoFile]) -> Status:
    folder = f"models--{repository.replace('/', '--')}"
    blobs = Path(constants.HF_HUB_CACHE, folder, "blobs")
    total = sum(file.size for file in files)
    if not total:
        return Status()
    done = sum(_downloaded_bytes(blobs, file) for file in files)
    return Status(done / total, f"{readable_size(done)} of {readable_size(total)}")


def _downloaded_bytes(blobs: Path, file: RepoFile) -> int:
    """A blob is named by its hash, and has a suffix for as long as it is incomplete."""
    digest = file.lfs.sha256 if file.lfs else file.blob_id
    sizes = [0]
    for blob in blobs.glob(f"{digest}*"):
        # The client renames the file once it is whole.
        with contextlib.suppress(FileNotFoundError):
            sizes.append(blob.stat().st_size)
    return max(sizes)
