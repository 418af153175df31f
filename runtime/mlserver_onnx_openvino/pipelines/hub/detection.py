"""Finds the task of a model that has no `pipeline` setting."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...core.errors import LoadError
from ...core.exports import EMBEDDING_OUTPUTS
from ...core.tensors import Signature
from .config import Config, read_config
from .folder import find
from .generation_config import FILE as _GENERATION
from .processors import FILE
from .sentence import read_wrapper


def may_have_task(folders: Sequence[Path]) -> bool:
    return find(folders, "config.json", "modules.json", FILE, _GENERATION) is not None


def detect_task(folders: Sequence[Path], graph: Signature) -> str | None:
    """The type of a built-in pipeline, which may still turn out unable to load."""
    if not may_have_task(folders):
        return None
    try:
        config, is_readable = read_config(folders), True
        is_cross_encoder = read_wrapper(folders).model_type == "CrossEncoder"
    except LoadError:
        # The graph gives a hint, and that pipeline then reports the broken file.
        config, is_readable, is_cross_encoder = Config(), False, False
    outputs = {spec.name: spec for spec in graph.outputs}
    logits = outputs.get("logits")
    shape = list(logits.shape or ()) if logits else []
    if graph.input_names == {"pixel_values"}:
        is_classifier = (
            config.is_for("ForImageClassification") or not config.architectures
        )
        return "image_classification" if is_classifier and len(shape) == 2 else None
    if config.is_decoder_only and logits and "input_ids" in graph.input_names:
        return "text_generation"
    if "input_ids" not in graph.input_names or any(
        name.startswith(("decoder_", "encoder_", "pixel_"))
        for name in graph.input_names
    ):
        return None
    if len(shape) == 2 and (
        config.is_for("ForSequenceClassification") or not is_readable
    ):
        is_one_score = shape[1] == 1 or (shape[1] == -1 and len(config.id2label) == 1)
        is_reranker = is_cross_encoder or _looks_like_reranker(config)
        return "rerank" if is_one_score and is_reranker else "text_classification"
    is_part = config.is_encoder_decoder and not find(folders, "modules.json")
    is_embedder = not (EMBEDDING_OUTPUTS.isdisjoint(outputs) or logits or is_part)
    return "text_embedding" if is_embedder or "sentence_embedding" in outputs else None


def _looks_like_reranker(config: Config) -> bool:
    """A classifier of one class has named it, or states its kind of problem."""
    if config.sentence_transformers or config.sbert_ce_default_activation_function:
        return True
    is_named = any(
        not re.fullmatch(r"LABEL_\d+", str(x)) for x in config.id2label.values()
    )
    return not is_named and config.problem_type not in (
        "multi_label_classification",
        "regression",
    )
