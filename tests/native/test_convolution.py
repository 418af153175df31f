"""Our convolution, and the edit that puts it into a graph."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mlserver_onnx_openvino.engine.sessions import SessionConfig, open_cpu
from mlserver_onnx_openvino.graph.normalise import normalise
from mlserver_onnx_openvino.native.library import CONVOLUTION, instruction_set_for
from mlserver_onnx_openvino.native.packing import pack_filters
from mlserver_onnx_openvino.verification.voices.convolutions import replace_convolutions
from tests.support import graphs
from tests.support.generators import Writer

PLAIN = {
    "dilation": 1,
    "padding": 1,
    "slope": 1.0,
    "phases": 1,
    "crop": 0,
    "adds_input": 0,
}


def values(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


@pytest.mark.parametrize("length", [1, 23, 48, 401])
@pytest.mark.parametrize(
    ("rows", "channels", "taps", "dilation", "phases"),
    [(1, 3, 7, 12, 1), (9, 9, 3, 2, 1), (140, 5, 1, 1, 1), (136, 700, 2, 1, 8)],
)
def test_it_is_the_convolution(
    run_operator, length, rows, channels, taps, dilation, phases
):
    x = values(2, channels, length)
    filters = values(rows, channels, taps)
    bias = values(rows)
    reach = (taps - 1) * dilation
    padding = (reach + 1) // 2
    crop = phases // 2
    padded = np.pad(
        np.where(x < 0, x * 0.25, x), ((0, 0), (0, 0), (padding, reach + 1))
    )
    windows = sliding_window_view(padded, reach + 1, 2)[:, :, : length + 1, ::dilation]
    sums = np.einsum("nclt,rct->nrl", windows, filters, optimize=True) + bias[:, None]
    interleaved = sums.reshape(2, -1, phases, length + 1).swapaxes(2, 3)
    expected = interleaved.reshape(2, rows // phases, -1)[
        ..., crop : crop + length * phases
    ]
    adds_input = rows == channels
    actual = run_operator(
        CONVOLUTION,
        {"x": x, "weights": pack_filters(filters), "bias": bias},
        dilation=dilation,
        padding=padding,
        slope=0.25,
        phases=phases,
        crop=crop,
        adds_input=int(adds_input),
    )
    np.testing.assert_allclose(
        actual, expected + x if adds_input else expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("shape", "rows", "changes"),
    [
        ((1, 5, 9), 6, {}),
        ((4, 9), 6, {}),
        ((1, 4, 9), 9, {}),
        ((1, 4, 9), 6, {"adds_input": 1}),
        ((1, 4, 9), 6, {"phases": 4}),
    ],
)
def test_shapes_that_do_not_fit_are_refused(run_operator, shape, rows, changes):
    inputs = {
        "x": values(*shape),
        "weights": pack_filters(values(6, 4, 3)),
        "bias": values(rows),
    }
    with pytest.raises(InvalidArgument, match=r"expected|fits"):
        run_operator(CONVOLUTION, inputs, **PLAIN | changes)


def test_a_vocoder_s_layers_are_replaced_and_others_are_left(tmp_path):
    w = Writer()
    op = w.op
    x = op("LeakyRelu", "x", alpha=0.1)
    x = op("ConvTranspose", x, values(6, 4, 8), values(4), strides=[4], pads=[2, 2])
    inner = op("Conv", op("LeakyRelu", x), values(4, 4, 5), dilations=[3], pads=[6, 6])
    x = op("Conv", op("Add", inner, x), values(4, 1, 3), group=4, pads=[1, 1])
    op("Conv", x, values(2, 4, 3), name="y")
    model = w.model([graphs.tensor("x", shape=["n", 6, "t"])], ["y"])
    normalise(model)
    path = graphs.save(tmp_path, model)
    changed = tmp_path / "changed.onnx"
    assert replace_convolutions(path, changed)
    operators = [node.op_type for node in onnx.load(changed).graph.node]
    assert operators == [CONVOLUTION, CONVOLUTION, "Conv", "Conv"]
    config = SessionConfig(native_operators=instruction_set_for(True))
    inputs = {"x": values(2, 6, 70)}
    expected, actual = (
        open_cpu(p, config, 1).run(inputs)["y"] for p in (path, changed)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
