"""Starts a server for the targets on the command line."""

import argparse
import tempfile
from pathlib import Path

from ...config.settings_files import read_settings
from ...core.errors import LoadError
from ...core.runtime_tuning import return_free_memory
from ...core.tensors import listed
from ...mlserver_compat.launch import check_server_settings, run_server
from ...model_store.scan import FolderScan
from ..pull.source import PullRequest
from .announcement import announce
from .settings import overrides_from
from .targets import draft_folder, root_for


def serve(options: argparse.Namespace) -> None:
    overrides = overrides_from(options)
    overrides.export_variables()
    server_settings = check_server_settings(overrides.server)
    if options.served_model_name and len(options.targets) > 1:
        raise LoadError("--served-model-name needs exactly one target")
    requests = [
        PullRequest(target, options.revision, options.file, options.weights, True)
        for target in options.targets
    ]
    with (
        tempfile.TemporaryDirectory(prefix="mlserver-serve-") as scratch,
        tempfile.TemporaryDirectory(prefix="mlserver-draft-") as draft_scratch,
    ):
        if options.draft_model:
            draft = draft_folder(options.draft_model, Path(draft_scratch))
            overrides.set_option("pipeline", {"draft_model": str(draft)})
        root = root_for(requests, Path(scratch))
        if options.served_model_name:
            _require_one_model(root)
        return_free_memory()
        run_server(root, server_settings, overrides.model, announce)


def _require_one_model(root: Path) -> None:
    names = {entry.name for entry in FolderScan(root, read_settings).entries}
    if len(names) > 1:
        raise LoadError(
            f"--served-model-name needs one model, got {listed(sorted(names))}"
        )
