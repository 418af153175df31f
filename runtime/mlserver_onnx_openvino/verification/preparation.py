"""Turns a model's file into the guarded graphs that the providers run."""

import copy
from dataclasses import dataclass
from pathlib import Path

import onnx

from ..engine.plan import CPU_GRAPH, OPENVINO_GRAPH, OPTIONAL_GRAPH, ExecutionPlan
from ..engine.sessions import RunFailure, SessionConfig, open_for_inspection
from ..graph import interface, storage
from ..graph.index import Graph
from ..graph.normalise import normalise
from ..graph.operators import RESHAPING
from ..graph.protos import ML_DOMAIN, STANDARD_DOMAINS, graphs
from .guards import hazards, repairs, traps
from .guards.sizes import time_follows_shapes, unbounded_reason
from .guards.substitutes import drop_idle_casts
from .precision import tolerance_for

_SCRATCH_GRAPH = "scratch.onnx"
_KEEPING_VALUES = RESHAPING | {"Cast", "QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class Prepared:
    # The plan has what the graph alone shows. Running the graph completes it.
    plan: ExecutionPlan
    findings: hazards.Findings
    # This is the model as a request with no optional input sees it, without guards.
    model: onnx.ModelProto
    graph: Graph
    external_files: frozenset[str]
    # ONNX Runtime would compute the file as it is wrongly.
    is_repaired: bool


def prepare(
    stored: storage.StoredModel, folder: Path, config: SessionConfig, prefix: str = ""
) -> Prepared:
    """Write the graphs to `folder`, which has the weights. This changes `stored`."""
    model = stored.model
    normalise(model)
    labels = interface.replace_zipmaps(model)
    signature, warnings = interface.read_signature(model)
    interface.separate_dimensions(model)
    total_nodes = len(model.graph.node)
    types = _types_of_other_domains(model, folder)
    is_repaired = repairs.repair(model)

    trap_meanings: dict[int, str] = {}
    unbounded = None
    if signature.optional_inputs:
        graph = Graph(model, folder, types)
        trap_meanings |= _save_with_traps(
            graph, model, folder / (prefix + OPTIONAL_GRAPH)
        )
        unbounded = unbounded_reason(graph)
    interface.use_defaults(model)
    graph = Graph(model, folder, types)
    trap_meanings |= _save_with_traps(graph, model, folder / (prefix + CPU_GRAPH))

    drop_idle_casts(graph, model)
    interface.strip_unused(model)
    graph = Graph(model, folder, types)
    for_openvino = copy.deepcopy(model)
    findings = hazards.guard(graph, for_openvino)
    interface.copy_echoed_inputs(for_openvino)
    storage.save(for_openvino, folder / (prefix + OPENVINO_GRAPH))
    storage.save_canary(folder)

    findings.guards.traps |= trap_meanings
    plan = ExecutionPlan(
        signature,
        findings.guards,
        tolerance_for(graph, config.precision),
        stored.weight_bytes,
        total_nodes,
        labels,
        warnings,
        time_follows_shapes=time_follows_shapes(graph),
        probability_outputs=frozenset(
            name for name in graph.outputs if _holds_probabilities(graph, name)
        ),
        unbounded_reason=unbounded or unbounded_reason(graph),
        prefix=prefix,
    )
    return Prepared(plan, findings, model, graph, stored.external_files, is_repaired)


def _holds_probabilities(graph: Graph, name: str) -> bool:
    while (node := graph.producers.get(name)) and node.op_type in _KEEPING_VALUES:
        name = node.input[0]
    return node is not None and node.op_type in ("Softmax", "Sigmoid")


def _save_with_traps(
    graph: Graph, model: onnx.ModelProto, path: Path
) -> dict[int, str]:
    guarded = copy.deepcopy(model)
    meanings = traps.add_traps(graph, graphs(guarded.graph))
    storage.save(guarded, path)
    return meanings


def _types_of_other_domains(model: onnx.ModelProto, folder: Path) -> dict[str, int]:
    """Only ONNX Runtime knows what types its own operators give, so this asks it."""
    outputs = {value.name for value in model.graph.output}
    names = [
        name
        for node in model.graph.node
        # ONNX Runtime has a few in ONNX's own domain, such as
        # SimplifiedLayerNormalization.
        if node.domain != ML_DOMAIN
        and not (node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type))
        for name in node.output
        if name and name not in outputs
    ]
    if not names:
        return {}
    exposed = copy.deepcopy(model)
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    storage.save(exposed, folder / _SCRATCH_GRAPH)
    try:
        output_types = open_for_inspection(folder / _SCRATCH_GRAPH).output_types()
    except RunFailure:
        return {}  # The load proper will report this.
    kinds = {
        f"tensor({n.lower()})": kind for n, kind in onnx.TensorProto.DataType.items()
    }
    return {
        name: kinds[output_types[name]] for name in names if output_types[name] in kinds
    }
