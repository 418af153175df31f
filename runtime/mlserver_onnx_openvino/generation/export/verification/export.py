"""Reads the graphs of an export, and the layout of its cache from their inputs."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnx import helper

from ....config.exports import (
    CACHE_PREFIX,
    DECODER,
    EMBEDDING_OUTPUTS,
    ENCODER,
    CannotGenerate,
    role_of,
)
from ....config.hub.model_config import Config
from ....core.errors import LoadError
from ....core.tensors import TensorSpec, listed
from ....engine.sessions import ALIAS
from ....graph import fused, interface
from ....graph.editing import unique_name
from ....graph.normalise import normalise
from ....graph.protos import (
    all_nodes,
    assign,
    attribute,
    bodies,
    graphs,
    operand,
    opset_of,
)
from ....graph.storage import StoredModel
from ...layout import (
    ENCODED,
    KNOWN_INPUTS,
    LOGITS,
    CacheLayout,
    CacheTensor,
    FeatureInput,
    Stage,
)
from .cross_attention import expose_attention

_OF_SOURCE = re.compile(r"encoder|cross")
# A merged decoder has both of its graphs as the branches of an If on this input.
_SWITCH = "use_cache_branch"
_OLDEST_OPSET = 11
# This is the index of the input in which each operator takes its cosines.
_ROTARY_TABLES = {fused.ATTENTION: fused.COSINES_SLOT, "RotaryEmbedding": 2}


@dataclass(frozen=True)
class Export:
    """An export's graphs.

    Each has only the outputs that `Decoder` reads, under its names.
    """

    models: dict[Stage, StoredModel]
    layout: CacheLayout


def has_cache(model: onnx.ModelProto) -> bool:
    return any(CACHE_PREFIX.match(value.name) for value in model.graph.input)


def is_cached_embedder(model: onnx.ModelProto) -> bool:
    """An embedder made from a language model may keep the inputs of its cache."""
    outputs = {value.name for value in model.graph.output}
    return (
        has_cache(model) and LOGITS not in outputs and bool(outputs & EMBEDDING_OUTPUTS)
    )


def read_export(
    files: Mapping[str, StoredModel], config: Config, features: FeatureInput | None
) -> Export:
    """Reads the graphs in `files`, which are by their file names, without changing
    them.
    """
    models = _by_stage(copy.deepcopy(dict(files)))
    inputs: dict[Stage, tuple[TensorSpec, ...]] = {}
    for stage, stored in models.items():
        normalise(stored.model)
        if opset_of(stored.model) < _OLDEST_OPSET:
            raise CannotGenerate(f"its opset is older than {_OLDEST_OPSET}")
        _fix_head_size(stored.model, config.head_dim)
        try:
            inputs[stage] = interface.read_signature(stored.model)[0].inputs
        except LoadError as error:
            raise CannotGenerate(str(error)) from None
    layout = _read_layout(inputs[Stage.STEP], Stage.ENCODER in models)
    for spec in inputs.get(Stage.ENCODER, ()):
        if features and spec.name == features.name:
            layout = replace(layout, features=_with_graph_shape(features, spec))
    past = [tensor.name for tensor in layout.past]
    source = [tensor.name for tensor in layout.source if tensor.name != ENCODED]
    outputs = {
        Stage.ENCODER: [ENCODED],
        Stage.FIRST: [LOGITS, *past, *source],
        Stage.STEP: [LOGITS, *past],
    }
    for stage, stored in models.items():
        _keep_outputs(stored.model, outputs[stage])
        known = KNOWN_INPUTS if layout.has_encoder else KNOWN_INPUTS - {ENCODED}
        if stage == Stage.STEP:
            known = known.union(past, source)
        elif stage == Stage.ENCODER:
            text_inputs = ("input_ids", "attention_mask")
            known = frozenset(
                [layout.features.name] if layout.features else text_inputs
            )
        used = {value.name for value in stored.model.graph.input}
        if unknown := [s.name for s in inputs[stage] if s.name in used - known]:
            raise CannotGenerate(f"we have no value for its inputs {listed(unknown)}")
    if layout.features:
        gives_attention = expose_attention(models[Stage.FIRST].model, layout)
        layout = replace(layout, gives_attention=gives_attention)
    limits = [config.positions, *_rotary_positions(models[Stage.STEP].model)]
    return Export(
        models, replace(layout, positions=min(filter(None, limits), default=None))
    )


def _with_graph_shape(features: FeatureInput, spec: TensorSpec) -> FeatureInput:
    """The graph's own sizes win. Older exports leave them free, but take only one."""
    if spec.shape is None:
        return features
    sizes = zip(spec.shape[1:], features.shape, strict=True)
    shape = tuple(size if size > 0 else default for size, default in sizes)
    return replace(features, shape=shape)


def _fix_head_size(model: onnx.ModelProto, size: int | None) -> None:
    """Sets the last axis of the cache, which onnxruntime-genai leaves free."""
    for value in model.graph.input if size else ():
        axes = value.type.tensor_type.shape.dim
        is_free = [not axis.dim_value for axis in axes]
        if CACHE_PREFIX.match(value.name) and is_free == [True, False, True, True]:
            axes[-1].dim_value = size


def _rotary_positions(model: onnx.ModelProto) -> Iterator[int]:
    """The lengths of the tables that a fused file's rotary embeddings read.

    With `longrope`, a branch picks one of two by the longest row of a batch. Entries
    that were made with the first would be wrong under the second.
    """
    shapes = {
        t.name: t.dims for graph in graphs(model.graph) for t in graph.initializer
    }
    sources = defaultdict[str, list[str]](list)
    for node in all_nodes(model.graph):
        if node.op_type == "Constant":
            shapes[node.output[0]] = node.attribute[0].t.dims
        elif node.op_type == "Identity":
            sources[node.output[0]].append(node.input[0])
        for branch in bodies(node):
            for name, value in zip(node.output, branch.output, strict=False):
                sources[name].append(value.name)
    nodes = (node for node in model.graph.node if node.op_type in _ROTARY_TABLES)
    pending = list({operand(node, _ROTARY_TABLES[node.op_type]) for node in nodes})
    while pending:
        name = pending.pop()
        pending += sources[name]
        if len(shapes.get(name, ())) == 2:
            yield shapes[name][0]


def _by_stage(files: dict[str, StoredModel]) -> dict[Stage, StoredModel]:
    models = {}
    for name, stored in files.items():
        if role_of(Path(name)) == ENCODER:
            models[Stage.ENCODER] = stored
        elif any(value.name == _SWITCH for value in stored.model.graph.input):
            models[Stage.FIRST] = _take_branch(copy.deepcopy(stored), "else_branch")
            models[Stage.STEP] = _take_branch(stored, "then_branch")
        else:
            models[Stage.STEP if has_cache(stored.model) else Stage.FIRST] = stored
    if Stage.STEP not in models:
        raise CannotGenerate("it has no KV cache")
    if Stage.FIRST not in models and (Stage.ENCODER in models or len(files) > 1):
        raise CannotGenerate(f"it has no {DECODER}.onnx")
    return models


def _take_branch(stored: StoredModel, key: str) -> StoredModel:
    graph = stored.model.graph
    nodes = []
    for node in graph.node:
        if node.op_type != "If" or node.input[0] != _SWITCH:
            nodes.append(node)
            continue
        branch = attribute(node, key)
        nodes += branch.node
        graph.initializer.extend(branch.initializer)
        nodes += (
            helper.make_node("Identity", [inner.name], [outer], unique_name())
            for inner, outer in zip(branch.output, node.output, strict=True)
            if inner.name != outer
        )
    assign(graph.node, nodes)
    return stored


def _read_layout(inputs: tuple[TensorSpec, ...], has_encoder: bool) -> CacheLayout:
    ids = next((spec for spec in inputs if spec.name.endswith("input_ids")), None)
    if ids is None or len(ids.shape or ()) != 2:
        raise CannotGenerate("its decoder has no input 'input_ids' of rank 2")
    past: list[CacheTensor] = []
    source: list[CacheTensor] = []
    for spec in inputs:
        if CACHE_PREFIX.match(spec.name) or (has_encoder and spec.name == ENCODED):
            is_from_encoder = has_encoder and _OF_SOURCE.search(spec.name)
            tensor = _cache_tensor(spec, ids.dimension_names[0])
            (source if is_from_encoder else past).append(tensor)
    return CacheLayout(tuple(past), tuple(source), has_encoder)


def _cache_tensor(spec: TensorSpec, batch_name: str) -> CacheTensor:
    """Of the two free axes, the batch's has the name that it has in `input_ids`, or is
    first.
    """
    shape = list(spec.shape or ())
    free = [axis for axis, size in enumerate(shape) if size == -1]
    if len(free) == 1 and 1 in shape:
        free.insert(0, shape.index(1))  # The graph takes one sequence at a time.
    if len(free) != 2:
        raise CannotGenerate(
            f"expected its input {spec.name!r} to have two free axes, for the batch "
            f"and the length, got shape {shape}"
        )
    if batch_name and spec.dimension_names[free[1]] == batch_name:
        free.reverse()
    return CacheTensor(spec.name, spec.dtype, tuple(map(abs, shape)), *free)


def _keep_outputs(model: onnx.ModelProto, names: list[str]) -> None:
    graph = model.graph
    outputs_by_key = {_key(value.name): value for value in graph.output}
    outputs_by_key[ENCODED] = outputs_by_key.get("last_hidden_state", graph.output[0])
    outputs = []
    for name in names:
        if (value := outputs_by_key.get(_key(name))) is None:
            description = repr(name) if name == LOGITS else f"for the cache's {name!r}"
            raise CannotGenerate(f"it has no output {description}")
        alias = ALIAS + name
        kind = value.type.tensor_type.elem_type
        copied = helper.make_node("Identity", [value.name], [alias], unique_name())
        graph.node.append(copied)
        outputs.append(helper.make_tensor_value_info(alias, kind, None))
    assign(graph.output, outputs)
    graph.ClearField("value_info")
    interface.strip_unused(model)


def _key(name: str) -> str:
    match = CACHE_PREFIX.match(name)
    return f"cache{name[match.end() :]}" if match else name
