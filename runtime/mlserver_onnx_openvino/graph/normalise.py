"""Brings a model into the one form that the guards can read, with the same meaning.

Afterwards it has no functions, its nodes are in order, and every node and tensor has a
name that nothing else in the model has.
"""

import contextlib
import heapq
import locale
from collections import defaultdict
from collections.abc import Mapping

import onnx
from onnx import GraphProto, helper

from ..core.errors import LoadError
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
_DEFAULT_LOCALE = "en_US.UTF-8"
_NEUTRAL_LOCALE = "C.UTF-8"
# These languages have their own upper and lower case of the letter i.
_OWN_CASE_RULES = ("tr_", "az_", "crh_", "ku_", "tt_", "lt_")


def normalise(model: onnx.ModelProto) -> None:
    _merge_opsets(model)
    if model.functions:
        _inline_functions(model)
    for graph in reversed(list(graphs(model.graph))):
        _sort(graph)
    taken = set(defined_in(model.graph))
    for node in model.graph.node:
        for body in bodies(node):
            _make_names_unique(body, {}, taken)
    name_nodes(model.graph)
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
        name = attribute(node, "locale", b"").decode() or _DEFAULT_LOCALE
        if _is_installed(name):
            continue
        if name.startswith(_OWN_CASE_RULES) or not _is_installed(_NEUTRAL_LOCALE):
            raise LoadError(f"the model needs the locale {name!r}: install it")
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
    opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
    for holder in [model, *model.functions]:
        assign(holder.opset_import, opsets)


def _inline_functions(model: onnx.ModelProto) -> None:
    """Replaces each call of one of the model's functions with the function's nodes.

    The inliner in `onnx` itself is of no use, as it drops the defaults of attributes.
    """
    # This import is slow, and few models need it.
    import onnx_ir
    from onnx_ir.passes.common import InlinePass, NameFixPass

    for function in model.functions:
        # The inliner gives a result the name of the call's output. Without a copy, it
        # would rename an input that the function returns unchanged.
        for slot, name in enumerate(function.output):
            copy = f"{name}#result{slot}"
            function.node.append(helper.make_node("Identity", [name], [copy]))
            function.output[slot] = copy
    inlined = onnx_ir.from_proto(model)
    try:
        InlinePass()(inlined)
    except (onnx_ir.passes.PreconditionError, ValueError) as error:
        raise LoadError(f"the model's functions cannot be inlined: {error}") from None
    NameFixPass()(inlined)
    model.CopyFrom(onnx_ir.to_proto(inlined))
    model.ClearField("functions")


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
    renamed = {name: _unused(name, taken) for name in dict.fromkeys(defined_in(graph))}
    names = {**outer, **renamed}
    _rename(graph, names)
    for node in graph.node:
        for body in bodies(node):
            _make_names_unique(body, names, taken)


def name_nodes(graph: GraphProto) -> None:
    """Gives each node a unique name, which is the same each time a file is read."""
    taken: set[str] = set()
    for node in all_nodes(graph):
        node.name = _unused(node.name or next(filter(None, node.output), "node"), taken)


def _unused(preferred: str, taken: set[str]) -> str:
    name = preferred
    while name in taken:
        name = f"{preferred}#{len(taken)}" if name == preferred else f"{name}#"
    taken.add(name)
    return name


def _sort(graph: GraphProto) -> None:
    """Put each node after those that it reads, and otherwise keep their order."""
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output}
    waiting_for = []
    readers = defaultdict(list)
    for index, node in enumerate(nodes):
        sources = {producers[name] for name in names_read(node) if name in producers}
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
