"""Finds where a request could make OpenVINO compute wrongly, and guards it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import onnx
from onnx import NodeProto, TensorProto, helper

from ...engine.guards import MAX_FLOAT_INPUT, Guards
from ...engine.sessions import CPU_ONLY_GRAPH
from ...graph import operators
from ...graph.editing import Additions, rewrite
from ...graph.index import Graph
from ...graph.operators import FLOATS, WIDE_INTEGERS
from ...graph.protos import attribute, describe, graphs, operand
from . import floats, indices, integers, sizes, substitutes, traps
from .operands import Operands
from .preconditions import faults_of

_NOT_FINITE = "a NaN or an infinity arises"


@dataclass
class Findings:
    guards: Guards = field(default_factory=Guards)
    # A hazard that cannot be guarded: the model belongs on the CPU provider.
    fallback_reason: str | None = None
    # Integer inputs that are only converted to floats or booleans, as masks are.
    flag_inputs: set[str] = field(default_factory=set)
    # A large value in a request could become a size or a count.
    values_set_sizes: bool = False
    # The tensors whose shapes depend on the values in a request.
    sized_by_data: set[str] = field(default_factory=set)
    # Nodes that have no trap in OpenVINO's graph, and whose preconditions depend on the
    # shapes of a request. They need screening if OpenVINO leaves them to the CPU
    # provider.
    untrapped_nodes: set[str] = field(default_factory=set)


def guard(graph: Graph, model: onnx.ModelProto) -> Findings:
    """Derive the guards, and make `model` into the graph that OpenVINO runs."""
    findings = Findings(fallback_reason=integers.oversized_constant(graph))
    _guard_inputs(graph, findings)
    _find_control_inputs(graph, findings)
    _NodeGuards(graph, findings).apply(model)
    limits = findings.guards.exact_up_to
    for bound in findings.guards.index_bounds:
        if max(bound.sizes) <= limits.get(bound.input, 0):
            del limits[bound.input]  # The bound is the stricter check.
    return findings


def _guard_inputs(graph: Graph, findings: Findings) -> None:
    guards = findings.guards
    for name in graph.inputs:
        if graph.types[name] in WIDE_INTEGERS:
            limit = min(integers.exact_up_to(graph, name), integers.EXACT_WHEN_MOVED)
            guards.exact_up_to[name] = int(limit)
            if limit == integers.EXACT_WHEN_MOVED:
                findings.flag_inputs.add(name)
        elif graph.types[name] in FLOATS:
            is_limited = graph.types[name] == TensorProto.FLOAT and (
                floats.needs_size_limit(graph, name)
            )
            guards.float_limits[name] = MAX_FLOAT_INPUT if is_limited else math.inf
        if not graph.is_static(name):
            guards.resizable_inputs.append(name)


def _find_control_inputs(graph: Graph, findings: Findings) -> None:
    for source in graph.inputs:
        if user := _controlled_node(graph, source):
            findings.guards.control_inputs.append(source)
            # Each new value is run on both providers, which only pays for a few values.
            if (
                len(graph.shapes.get(source, ())) > 1
                and None in graph.shapes[source][1:]
            ):
                findings.fallback_reason = (
                    f"input {source!r} feeds {user.op_type}, and no guard knows which "
                    "values are safe there"
                )


def _controlled_node(graph: Graph, source: str) -> NodeProto | None:
    seen = {source}
    pending = [source]
    while pending:
        name = pending.pop()
        for node, slot in graph.consumers.get(name, []):
            if operators.is_control_operand(
                node, slot, graph.types.get(name) in WIDE_INTEGERS
            ):
                return node
            carries = node.op_type in operators.ELEMENTWISE - operators.COMPARING
            if carries or operators.moves(node, slot):
                pending += set(node.output) - seen
                seen.update(node.output)
    return None


def _is_size_sensitive(graph: Graph, node: NodeProto) -> bool:
    """Returns whether OpenVINO is known to get the node wrong at some sizes only."""
    op = node.op_type
    shape = graph.shapes.get(node.input[0]) if node.input else ()
    if shape is not None and None not in shape:
        return False
    is_padded_to_fit = attribute(node, "auto_pad", b"").startswith(b"SAME")
    if op == "Compress" or (op == "ConvTranspose" and is_padded_to_fit):
        return True
    if op == "Pad":
        return bool(attribute(node, "mode", b"constant") != b"constant")
    if op == "Resize" and _only_refills(graph, node):
        return False
    rounds_sizes = (
        op in ("Resize", "Upsample")
        or attribute(node, "ceil_mode")
        or ("Pool" in op and is_padded_to_fit)
    )
    shapes = (graph.shapes.get(name, (None, None)) for name in graph.inputs)
    return bool(rounds_sizes) and any(None in shape[1:] for shape in shapes)


def _only_refills(graph: Graph, resize: NodeProto) -> bool:
    """DETR resizes a mask of ones to given sizes, which no rounding can change."""
    name = resize.input[0]
    while (node := graph.producers.get(name)) and node.op_type in ("Cast", "Unsqueeze"):
        name = node.input[0]
    return bool(
        node
        and node.op_type == "ConstantOfShape"
        and operand(resize, 3)
        and attribute(resize, "mode", b"nearest") == b"nearest"
        and attribute(resize, "coordinate_transformation_mode") == b"asymmetric"
        and attribute(resize, "keep_aspect_ratio_policy", b"stretch") == b"stretch"
    )


class _NodeGuards:
    """Gives each node that has a hazard a check, a substitute or a trap."""

    def __init__(self, graph: Graph, findings: Findings) -> None:
        self._graph = graph
        self._findings = findings
        self._float_limits = floats.limits_to_check(graph)
        # The first request with each shape and each value of a control input can run on
        # both providers. That says nothing about these tensors' values and shapes.
        self._data = graph.downstream(
            set(graph.inputs) - set(findings.guards.control_inputs),
            lambda node: node.op_type not in operators.MEASURING,
        )
        findings.sized_by_data = sizes.sized_by(graph, self._data)
        findings.values_set_sizes = sizes.has_size_from(graph, self._data)
        self._nested = False
        # By the name of a Where: its slot, and the result and the node to check there.
        self._selected: dict[str, list[tuple[int, str, str]]] = defaultdict(list)

    def apply(self, model: onnx.ModelProto) -> None:
        graph = self._graph
        guards = self._findings.guards
        for index, body in reversed(list(enumerate(graphs(model.graph)))):
            self._nested = index > 0
            rewrite(body, graph.opset, self._edit)
        model.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.BOOL, None)
            for name in guards.check_outputs
        )
        on_cpu = [body for body in graphs(model.graph) if body.name == CPU_ONLY_GRAPH]
        guards.traps |= traps.add_traps(graph, on_cpu)

    def _edit(self, node: NodeProto, add: Additions) -> None:
        graph = self._graph
        result = node.output[0] if node.output else ""
        if _is_size_sensitive(graph, node):
            self._findings.guards.size_sensitive = True
        is_kept = self._needs_cpu_provider(node)
        location = describe(node)
        for slot, source, origin in self._selected.get(node.name, []):
            self._check_where_chosen(node.input[0], slot, source, origin, add)
        # What a kept node gives may go on to OpenVINO, so its size is checked too.
        if result in graph.from_values and integers.may_overflow(graph, node):
            check = integers.add_overflow_check(graph, node, add)
            self._note(check, "an integer grows too large", location)
        if is_kept:
            substitutes.keep_on_cpu(graph, node, add)
        elif node.op_type in operators.INDEXING:
            self._check_indices(node, add)
        elif kind := integers.division_type(graph, node):
            check = integers.add_division_check(node, kind, add)
            self._note(check, "an integer is divided by zero", location)
        else:
            substitutes.write_out(graph, node, add)
        if limit := self._float_limits.get(result):
            selector = floats.selecting_node(graph, result)
            if limit == math.inf and selector:
                where, slot = selector
                self._selected[where.name].append((slot, result, location))
            else:
                add.after_the_node()
                check = floats.add_finite_check(result, limit, add)
                self._note(check, _NOT_FINITE, location)

    def _check_where_chosen(
        self, condition: str, slot: int, source: str, location: str, add: Additions
    ) -> None:
        is_discarded = condition if slot == 2 else add.op("Not", condition)
        is_finite = floats.add_finite_check(source, math.inf, add)
        self._note(add.op("Or", is_discarded, is_finite), _NOT_FINITE, location)

    def _needs_cpu_provider(self, node: NodeProto) -> bool:
        graph = self._graph
        findings = self._findings
        # Such a tensor is often empty, and OpenVINO crashes on many of those.
        if findings.sized_by_data.intersection(node.input):
            return True
        if substitutes.differs_on_rare_values(graph, node):
            return True
        # A trap cannot run on OpenVINO, which reads zeros where it should fail.
        operands = Operands(graph, node, Additions(graph.opset))
        if node.op_type in operators.DIVIDING or not faults_of(operands):
            return False
        if operands.values_read & self._data:
            return True
        if operands.values_read & graph.varying:
            findings.guards.screened = True
        elif not all(map(graph.is_static, filter(None, node.input))):
            findings.untrapped_nodes.add(node.name)
        return False

    def _check_indices(self, node: NodeProto, add: Additions) -> None:
        graph = self._graph
        bounds = self._findings.guards.index_bounds
        # What is the same in every run is covered by the comparison at load.
        fixed = node.input[1] not in graph.varying and indices.table_sizes(graph, node)
        if fixed or indices.always_in_range(graph, node):
            return
        bound = None if self._nested else indices.bound_on_input(graph, node)
        if bound is None:
            check = indices.add_range_check(graph, node, add)
            self._note(check, "an index is out of range", describe(node))
        elif bound not in bounds:
            bounds.append(bound)

    def _note(self, check: str, hazard: str, location: str) -> None:
        if self._nested:
            self._findings.fallback_reason = (
                f"no guard can see inside a loop or branch whether {hazard} "
                f"at {location}"
            )
        else:
            self._findings.guards.check_outputs[check] = f"{hazard} at {location}"
