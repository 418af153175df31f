"""The repository class that `settings.json` names."""

import asyncio
import builtins
import contextlib
import os
from pathlib import Path

from mlserver import ModelSettings
from mlserver.errors import ModelNotFound
from mlserver.repository import ModelRepository, SchemalessModelRepository

from .config.settings_files import Values, is_for_us
from .core.errors import LoadError
from .mlserver_compat.install import install
from .model_store.catalogue import Catalogue


class VersionedRepository(ModelRepository):
    """Finds models and their version folders, and follows them as they change."""

    def __init__(self, root: str, overrides: Values | None = None) -> None:
        install()
        self.catalogue = Catalogue(Path(os.path.abspath(root)), overrides)

    async def list(self) -> builtins.list[ModelSettings]:
        models = await asyncio.to_thread(self.catalogue.scan)
        if not models and not is_for_us({}):
            # Another runtime's model, described by environment variables alone.
            return await SchemalessModelRepository("").list()
        all_settings = []
        for entry in (entry for entries in models.values() for entry in entries):
            # The server reports faulty settings when it comes to load them.
            with contextlib.suppress(LoadError):
                all_settings.append(entry.settings())
        return all_settings

    async def find(self, name: str) -> builtins.list[ModelSettings]:
        matching = [settings for settings in await self.list() if settings.name == name]
        if not matching:
            raise ModelNotFound(name)
        return matching
