"""Turns a recipe into a model that serves in this process."""

import contextlib
from collections.abc import AsyncIterator, Callable

from ..core.errors import LoadError
from ..core.messages import Backend
from ..pipelines.tasks import open_pipeline
from .generation import GenerationBackend
from .local import LocalBackend
from .recipe import Recipe
from .threads import run_detached


async def open_here(
    recipe: Recipe,
    on_close: Callable[[], None] = lambda: None,
    waits_for_imports: bool = True,
) -> Backend:
    """`on_close` is called in a thread. `load_pipeline` explains the flag."""
    pipeline, task = await run_detached(
        lambda: open_pipeline(
            recipe.name, recipe.options, recipe.plan, recipe.files, waits_for_imports
        )
    )
    if task and pipeline and pipeline.generator:
        return await GenerationBackend.open(recipe, pipeline.generator, task, on_close)
    return await LocalBackend.open(recipe.for_bare_graph(), pipeline, task, on_close)


@contextlib.asynccontextmanager
async def opened(recipe: Recipe | None) -> AsyncIterator[Backend]:
    """The `Opener` of a process that is sent the recipe of its model."""
    if recipe is None:
        raise LoadError("the server sent no model")
    backend = await open_here(recipe)
    try:
        yield backend
    finally:
        await backend.close()
