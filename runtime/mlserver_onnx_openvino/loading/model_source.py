"""Where a model's files and options come from: its settings, then its config.pbtxt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlserver import ModelSettings
from mlserver.utils import to_absolute_path

from ..config.files import ModelFiles, local_path, onnx_files
from ..config.settings import ModelOptions, parse_options
from ..config.triton.model_config import TritonConfig, find_config
from ..config.triton.reader import read_pbtxt
from ..config.versions import version_folders
from ..core.logs import logger, printable


def options_of(
    extra: Mapping[str, Any] | None, config: TritonConfig | None
) -> ModelOptions:
    options = parse_options(ModelOptions, extra)
    if config is None:
        return options
    explicit = options.model_dump(exclude_unset=True)
    overruled = {"instances"} if "optimize_for" in explicit else set()
    defaults = {k: v for k, v in config.options.items() if k not in overruled}
    return parse_options(ModelOptions, defaults | explicit, config.path.name)


def folders_of(settings: ModelSettings) -> list[Path]:
    """The folder of a model's settings, if it has one."""
    folder = Path(to_absolute_path(settings, "."))
    return [folder] if folder.is_absolute() else []


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files and options are. Its methods read the disk."""

    location: Path
    version: str | None
    home: Path | None
    config: TritonConfig | None
    options: ModelOptions
    max_batch_size: int

    @classmethod
    def of(cls, settings: ModelSettings) -> "ModelSource":
        parameters = settings.parameters
        uri, extra = (parameters.uri, parameters.extra) if parameters else (None, None)
        location = Path(to_absolute_path(settings, local_path(uri or "."))).absolute()
        home = next(iter(folders_of(settings)), None)
        path = find_config(home or location, location)
        config = read_pbtxt(path) if path else None
        if config and config.other_backend:
            logger.warning(
                "%s is not read: it is for %s, but the model's settings name this "
                "runtime",
                printable(str(path)),
                config.other_backend,
            )
            config = None
        is_set = "max_batch_size" in settings.model_fields_set
        size = (
            settings.max_batch_size if is_set or not config else config.max_batch_size
        )
        options = options_of(extra, config)
        return cls(location, settings.version, home, config, options, size)

    def files(self) -> ModelFiles:
        filename = self.config.filename if self.config else None
        if version := self._only_version(filename):
            logger.warning(
                "%s holds version folders, and only %s is served. To serve them all "
                'and follow changes, add to settings.json: "model_repository_'
                'implementation": "mlserver_onnx_openvino.VersionedRepository"',
                printable(str(self.location)),
                printable(version),
            )
            return replace(self, version=version).files()
        return ModelFiles.locate(self.location, self.version, self.home, filename)

    def _only_version(self, filename: str | None) -> str | None:
        """Picks the newest version, as MLServer's own repository makes one model of the
        folder.
        """
        location = self.location
        policy = self.options.versions
        if self.version or not location.is_dir() or onnx_files(location, filename):
            return None
        folders = version_folders(location)
        for folder in self.config.versions_among(folders) if self.config else folders:
            is_allowed = not isinstance(policy, list) or folder.name in policy
            if is_allowed and onnx_files(folder, filename):
                return folder.name
        return None
