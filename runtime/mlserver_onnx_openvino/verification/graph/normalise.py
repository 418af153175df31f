"""Brings a model into the one form that the guards can read, with the same meaning.

Afterwards it has no functions, its nodes are in order, and every node and tensor has a
name that nothing else in the model has.
"""

import contextlib
import copy
import heapq
import itertools
import locale
from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, helper

from ...core.errors import LoadError
from .protos import (
    STANDARD_DOMAINS,
    all_nodes,
    assign,
    attribute,
    bodies,
    defined_in,
    graphs,
    names_read,
    set_attribute,
)

# The opset for our own nodes, in a model that uses none of ONNX's main operators.
_DEFAULT_OPSET = 13
_DEEPEST_CALL = 100
_DEFAULT_LOCALE = "en_US.UTF-8"
_NEUTRAL_LOCALE = "C.UTF-8"
# These languages have their own upper and lower case of the letter i.
_OWN_CASE_RULES = ("tr_", "az_", "crh_", "ku_", "tt_", "lt_")


def normalise(model: onnx.ModelProto) -> None:
    _merge_opsets(model)
    _Inliner(model).inline(model.graph, 0)
    model.ClearField("functions")
    for graph in reversed(list(graphs(model.graph))):
        _sort(graph)
    taken = set(defined_in(model.graph))
    for node in model.graph.node:
        for body in bodies(node):
            _make_names_unique(body, {}, taken)
    _name_nodes(model.graph)
    replace_missing_locales(model)


def replace_missing_locales(model: onnx.ModelProto) -> bool:
    """StringNormalizer needs a locale for changing case, and slim images have few.

    Returns whether anything was changed.
    """
    changed = False
    in_functions = [node for function in model.functions for node in function.node]
    for node in [*all_nodes(model.graph), *in_functions]:
        if node.op_type != "StringNormalizer":
            continue
        wanted = attribute(node, "locale", b"").decode() or _DEFAULT_LOCALE
        if _is_installed(wanted):
            continue
        if wanted.startswith(_OWN_CASE_RULES) or not _is_installed(_NEUTRAL_LOCALE):
            raise LoadError(f"the model needs the locale {wanted!r}: install it")
        set_attribute(node, "locale", _NEUTRAL_LOCALE)
        changed = True
    return changed


def _is_installed(name: str) -> bool:
    before = locale.setlocale(locale.LC_CTYPE)
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, name)
        locale.setlocale(locale.LC_CTYPE, before)
        return True
    return False


def _merge_opsets(model: onnx.ModelProto) -> None:
    """As in ONNX Runtime, the model's version of a domain holds in functions too."""
    versions: dict[str, int] = {}
    for holder in [model, *model.functions]:
        for opset in holder.opset_import:
            domain = "" if opset.domain in STANDARD_DOMAINS else opset.domain
            versions.setdefault(domain, opset.version)
    versions.setdefault("", _DEFAULT_OPSET)
    assign(model.opset_import, itertools.starmap(helper.make_opsetid, versions.items()))


class _Inliner:
    """Replaces calls of the model's functions with their nodes.

    onnx's own inliner drops the defaults of attributes, and it silently skips a
    function whose opset is not the model's.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._calls = itertools.count()

    def inline(self, graph: GraphProto, depth: int) -> None:
        if not self._functions:
            return
        nodes: list[NodeProto] = []
        for node in graph.node:
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for body in bodies(node):
                    self.inline(body, depth)
                nodes.append(node)
            elif depth == _DEEPEST_CALL:
                raise LoadError(f"function {function.name!r} calls itself")
            else:
                expanded = self._expand(node, function)
                self.inline(expanded, depth + 1)
                nodes += expanded.node
        assign(graph.node, nodes)

    def _expand(self, call: NodeProto, function: onnx.FunctionProto) -> GraphProto:
        body = GraphProto(node=function.node)
        prefix = f"{function.name}#{next(self._calls)}/"
        names = {
            name: prefix + name for graph in graphs(body) for name in defined_in(graph)
        }
        names |= dict.fromkeys(function.input, "")
        names |= zip(function.input, call.input, strict=False)
        copies = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if not actual:
                continue
            if names[formal] == prefix + formal:
                names[formal] = actual
            else:
                # The function returns one of its inputs, or one tensor twice.
                copies.append(helper.make_node("Identity", [names[formal]], [actual]))
        for graph in graphs(body):
            _rename(graph, names)
        given = {a.name: a for a in [*function.attribute_proto, *call.attribute]}
        for node in list(all_nodes(body)):
            if any(a.ref_attr_name for a in node.attribute):
                assign(node.attribute, _resolved(node, given))
        body.node.extend(copies)
        return body


def _resolved(
    node: NodeProto, given: Mapping[str, AttributeProto]
) -> Iterator[AttributeProto]:
    """The node's attributes, with the call's values in place of references to them."""
    for own in node.attribute:
        if not own.ref_attr_name:
            yield own
        elif own.ref_attr_name in given:
            value = copy.deepcopy(given[own.ref_attr_name])
            value.name = own.name
            yield value


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename the tensors of one graph, but not of those nested in it."""
    for value in [*graph.input, *graph.initializer, *graph.output, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def _make_names_unique(
    graph: GraphProto, outer: Mapping[str, str], taken: set[str]
) -> None:
    """Two branches may use one name for tensors of different types."""
    own = {name: _unused(name, taken) for name in dict.fromkeys(defined_in(graph))}
    names = {**outer, **own}
    _rename(graph, names)
    for node in graph.node:
        for body in bodies(node):
            _make_names_unique(body, names, taken)


def _name_nodes(graph: GraphProto) -> None:
    taken: set[str] = set()
    for node in all_nodes(graph):
        node.name = _unused(node.name or next(filter(None, node.output), "node"), taken)


def _unused(wanted: str, taken: set[str]) -> str:
    name = wanted
    while name in taken:
        name = f"{wanted}#{len(taken)}" if name == wanted else f"{name}#"
    taken.add(name)
    return name


def _sort(graph: GraphProto) -> None:
    """Put each node after those that it reads, and otherwise keep their order."""
    nodes = list(graph.node)
    made_by = {name: i for i, node in enumerate(nodes) for name in node.output}
    waiting_for = []
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        sources = {made_by[name] for name in names_read(node) if name in made_by}
        waiting_for.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = [index for index, count in enumerate(waiting_for) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting_for[reader] -= 1
            if not waiting_for[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise LoadError("the graph has a cycle: export the model again")
    if order != sorted(order):
        assign(graph.node, [nodes[index] for index in order])
