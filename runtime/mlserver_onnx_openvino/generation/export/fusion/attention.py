"""Gives each layer ONNX Runtime's fused attention, which writes its cache in place."""

from onnx import TensorProto, helper

from ....engine.sessions import ALIAS
from ....graph.builder import MICROSOFT
from ....graph.editor import Editor, NoMatch
from ....graph.fused import ATTENTION, AttentionForm, attention, rms_norm_of_heads
from ....graph.protos import attribute, attributes
from ...layout import LAST_POSITIONS, LONGEST, CacheLayout
from .layers import Heads, LayerFinder
from .probing import Part, Positions

# These are slots among the fused attention's inputs and outputs.
_PAST = slice(3, 5)
_LENGTHS = slice(5, 7)
_PRESENT = slice(1, 3)


def fuse_attention(editor: Editor, layout: CacheLayout) -> None:
    shapes = {tensor.name: tensor.shape for tensor in layout.past}
    layers = list(LayerFinder(editor, shapes).layers())
    if sorted(name for layer in layers for name in layer.past) != sorted(shapes):
        raise NoMatch("its attention has another form")
    positions = Positions(editor, layout)
    # Some exporters compute the scale from the shape of the queries. Running only the
    # first layer shows both, and verification finds out if another layer differs.
    first = layers[0]
    names = [name for name, _ in first.factors]
    known = Part(editor, layout, [*names, first.queries.split]).run(1, 1)
    if any(known[name].size != 1 for name in names):
        raise NoMatch("its attention is not scaled by one number")
    for layer in layers:
        _, cached_heads, _, width = shapes[layer.past[0]]
        parts = layer.queries, layer.keys, layer.values
        rotary = layer.keys.rotary
        scale = 1.0
        for (name, power), first_name in zip(layer.factors, names, strict=True):
            scale *= (editor.scalar(name) or float(known[first_name].item())) ** power
        form = AttentionForm(
            heads=known[first.queries.split].shape[1],
            cached_heads=cached_heads,
            scale=scale,
            soft_cap=layer.soft_cap,
            window=positions.window(layer.mask),
            rotary_tables=positions.rotary_tables(rotary) if rotary else (),
        )
        projections = _packed(editor, [_flat(editor, heads, width) for heads in parts])
        lengths = LAST_POSITIONS, LONGEST
        outputs = layer.result, editor.name(), editor.name()
        attention(editor, form, projections, layer.past, lengths, outputs)
    editor.commit()


def write_in_place(editor: Editor, layout: CacheLayout) -> None:
    """Makes each attention's cache an output, and has it take the rows' lengths.

    It also applies to a file that had the fused attention from the start.
    """
    for node in editor.index.nodes:
        if node.op_type == ATTENTION:
            inputs = list(node.input)
            outputs = list(node.output)
            inputs[_LENGTHS] = LAST_POSITIONS, LONGEST
            outputs[_PRESENT] = [ALIAS + name for name in inputs[_PAST]]
            options = attributes(node)
            editor.op(ATTENTION, *inputs, outputs=outputs, domain=MICROSOFT, **options)
    editor.model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.INT32, shape)
        for name, shape in ((LAST_POSITIONS, [None]), (LONGEST, []))
    )
    editor.commit()
    for tensor in layout.past:
        # Any other reader would take the cache's spare room for tokens.
        if [node.op_type for node in editor.index.readers(tensor.name)] != [ATTENTION]:
            raise NoMatch("it reads its cache outside of its attention")


def _flat(editor: Editor, heads: Heads, width: int) -> str:
    if (norm := heads.norm) is None:
        return heads.flat
    epsilon = attribute(norm, "epsilon")
    return rms_norm_of_heads(editor, heads.flat, norm.input[1], epsilon, width)


def _packed(editor: Editor, names: list[str]) -> list[str]:
    """The operator takes queries, keys and values as one tensor too."""
    node = editor.index.producers.get(names[0])
    is_packed = node and node.op_type == "Split" and list(node.output) == names
    return [node.input[0]] if node and is_packed else names
