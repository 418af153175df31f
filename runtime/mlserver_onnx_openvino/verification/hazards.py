"""Finds where a request could make OpenVINO compute wrongly, and guards it."""

from dataclasses import dataclass, field

from onnx import NodeProto, TensorProto, helper

from ..engine.guards import Guards
from . import division, floats, indices, integers, operators
from .graph import WIDE_INTEGERS, Additions, Graph, attribute

_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE}


@dataclass
class Findings:
    guards: Guards = field(default_factory=Guards)
    # A hazard that cannot be guarded: the model belongs on the CPU provider.
    fallback_reason: str | None = None
    # Integer inputs that are only converted to floats or booleans, as masks are.
    flag_inputs: set[str] = field(default_factory=set)


def guard(graph: Graph) -> Findings:
    """Derive the guards, and add the check outputs that they need to the graph."""
    findings = Findings(fallback_reason=integers.oversized_constant(graph))
    _guard_inputs(graph, findings)
    _find_control_inputs(graph, findings)
    _CheckInserter(graph, findings).insert()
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
        elif graph.types[name] in _FLOATS:
            guards.float_inputs.append(name)
        if not graph.is_static(name):
            guards.resizable_inputs.append(name)
    has_free_sizes = any(
        None in graph.shapes.get(n, (None, None))[1:] for n in graph.inputs
    )
    guards.size_sensitive = has_free_sizes and any(
        node.op_type in ("Resize", "Upsample")
        or attribute(node, "ceil_mode")
        or (
            attribute(node, "auto_pad", b"").startswith(b"SAME")
            and "Pool" in node.op_type
        )
        for node in graph.nodes
    )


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
    seen, pending = {source}, [source]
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


class _CheckInserter:
    """Adds a boolean output for each hazard that shows only while the graph runs."""

    def __init__(self, graph: Graph, findings: Findings) -> None:
        self._graph, self._findings = graph, findings
        self._from_values = graph.from_values()
        # Anything else is the same in every run, so the comparison at load covers it.
        self._varying = graph.downstream(
            graph.inputs,
            lambda node: (
                not (
                    node.op_type in operators.MEASURING
                    and graph.is_static(node.input[0])
                )
            ),
        )

    def insert(self) -> None:
        self._graph.rewrite(self._edit)
        self._graph.model.graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.BOOL, None)
            for name in self._findings.guards.check_outputs
        )

    def _edit(self, node: NodeProto, add: Additions) -> None:
        graph = self._graph
        if node.op_type in operators.INDEXING:
            fixed = node.input[1] not in self._varying and indices.table_sizes(
                graph, node
            )
            if fixed or indices.always_in_range(graph, node):
                return
            bound = None if add.nested else indices.bound_on_input(graph, node)
            if bound is None:
                self._note(
                    node,
                    add,
                    indices.add_range_check(node, add),
                    "an index is out of range",
                )
            elif bound not in self._findings.guards.index_bounds:
                self._findings.guards.index_bounds.append(bound)
        elif kind := division.integer_type(graph, node):
            if node.input[1] in self._varying:
                self._note(
                    node,
                    add,
                    division.add_zero_check(node, kind, add),
                    "an integer is divided by zero",
                )
        elif node.output[0] not in self._from_values:
            return
        elif integers.may_overflow(graph, node):
            check = integers.add_overflow_check(graph, node, add)
            self._note(node, add, check, "an integer grows too large")
        elif not add.nested and floats.may_hide_non_finite(graph, node):
            check = floats.add_finite_check(node, add)
            self._note(node, add, check, "a NaN or an infinity arises")

    def _note(self, node: NodeProto, add: Additions, check: str, hazard: str) -> None:
        place = f"{node.op_type} node {node.name or node.output[0]!r}"
        if add.nested:
            self._findings.fallback_reason = (
                f"no guard can see inside a loop or branch whether {hazard} at {place}"
            )
        else:
            self._findings.guards.check_outputs[check] = f"{hazard} at {place}"
