"""Our quantised product, beside a reference in NumPy."""

import math

import numpy as np
import pytest

from mlserver_onnx_openvino.graph.fused import hadamard
from mlserver_onnx_openvino.native.library import MATMUL
from mlserver_onnx_openvino.native.packing import pack_bytes, pack_nibbles

DEEP = 1 << 17
NOTHING = np.zeros(0, np.float32)
EPSILON = 0.5


def random_weights(random, bits, depth, columns):
    """Returns the packed weights, and the matrix that they stand for."""
    if bits == 8:
        levels = random.integers(0, 256, (depth, columns), np.uint8)
        scales = random.uniform(0.5, 2, columns).astype(np.float32)
        return pack_bytes(levels, scales), (levels - 128.0) * scales
    blocks = -(-depth // 32)
    levels = random.integers(0, 16, (columns, blocks, 32), np.uint8)
    # FP16 holds these exactly, as shares of their largest.
    scales = random.choice([-2e-7, 0, 1e-7, 4e-7], (columns, blocks)).astype(np.float32)
    matrix = ((levels - 8.0) * scales[..., None]).reshape(columns, -1).T[:depth]
    return pack_nibbles(levels[..., ::2] | levels[..., 1::2] << 4, scales), matrix


def multiply(
    run_operator, x, packed, norm_weights=NOTHING, addend=NOTHING, **attributes
):
    bits = 4 if packed.block_scales.size else 8
    defaults = {"bits": bits, "rotation": 1, "gated": 0, "epsilon": EPSILON}
    inputs = {"x": x, **packed._asdict(), "norm": norm_weights, "addend": addend}
    return run_operator(MATMUL, inputs, **defaults | attributes)


def reference(x, matrix, bits, rotation, gated, norm_weights=NOTHING):
    """Returns the product, and how far the rounding of near ties could move it."""
    x = x.astype(np.float64)
    if norm_weights.size:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * norm_weights
    if gated:
        gate, up = np.split(x, 2, -1)
        x = gate / (1 + np.exp(-gate)) * up
    rows, depth = x.shape
    x = (x.reshape(-1, rotation) @ hadamard(rotation)).reshape(x.shape)
    block = 32 if bits == 4 else 64
    groups = np.pad(x, [(0, 0), (0, -depth % block)]).reshape(rows, -1, block)
    steps = np.abs(groups).max(-1, keepdims=True) / 127
    levels = groups / steps
    rounded = (np.rint(levels) * steps).reshape(rows, -1)[:, :depth]
    is_tie = np.abs(levels % 1 - 0.5) < 1e-3
    doubt = (is_tie * steps).reshape(rows, -1)[:, :depth] + 1e-5 * np.abs(rounded)
    return rounded @ matrix, doubt @ np.abs(matrix)


@pytest.mark.parametrize("seed", range(60))
def test_it_equals_the_reference_and_no_row_affects_another(run_operator, seed):
    random = np.random.default_rng(seed)
    bits = int(random.choice([4, 8]))
    depth = int(random.integers(1, 40) * random.choice([1, 8, 64]))
    rows, columns = random.integers(1, [30, 100])
    form = {
        "rotation": math.gcd(depth, int(random.choice([1, 8 * bits]))),
        "gated": int(random.integers(2)),
    }
    if not form["gated"] and random.integers(2):
        form["norm_weights"] = random.normal(size=depth).astype(np.float32)
    packed, matrix = random_weights(random, bits, depth, columns)
    x = random.normal(0, 3, (rows, depth * (1 + form["gated"]))).astype(np.float32)
    actual = multiply(run_operator, x[None], packed, **form)[0]
    expected, doubt = reference(x, matrix, bits, **form)
    assert (np.abs(actual - expected) <= doubt).all()
    alone = multiply(run_operator, x[-1], packed, threads=1, **form)
    assert np.array_equal(alone, actual[-1])
    addend = random.permuted(actual)
    total = multiply(run_operator, x, packed, addend=addend, **form)
    assert np.allclose(total, actual + addend, 0, 1e-6 * np.abs(actual).max())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(run_operator, sign):
    x = np.full((1, DEEP), sign, np.float32)
    levels = np.tile(np.array([0, 255], np.uint8), (DEEP, 1))
    actual = multiply(run_operator, x, pack_bytes(levels, np.ones(2, np.float32)))
    assert np.allclose(actual / DEEP / sign, [[-128, 127]], 1e-4)
    nibbles = np.zeros((2, DEEP // 32, 16), np.uint8)
    nibbles[1] = 255
    packed = pack_nibbles(nibbles, np.ones(nibbles.shape[:2], np.float32))
    actual = multiply(run_operator, x, packed)
    assert np.allclose(actual / DEEP / sign, [[-8, 7]], 1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_nan_or_infinity_shows_in_its_own_row_only(run_operator, bits):
    packed, _ = random_weights(np.random.default_rng(0), bits, 64, 5)
    x = np.ones((5, 64), np.float32)
    x[0, 40] = np.nan
    x[1, 3] = np.inf
    x[2] = 0
    x[3] = 1e-42
    actual = multiply(run_operator, x, packed)
    assert not np.isfinite(actual[:2]).any()
    assert not actual[2:4].any() and np.isfinite(actual[4]).all()
    assert multiply(run_operator, x[:0], packed).shape == (0, 5)


@pytest.mark.parametrize(
    ("shape", "change", "cause"),
    [
        ((2, 96), {}, "weights: their shape"),
        ((2, 0), {}, "x: expected a last axis"),
        ((), {}, "x: expected a last axis"),
        ((1, 1, 1, 1, 64), {}, "more than 4 axes"),
        ((2, 129), {"gated": 1}, "two equal halves"),
        ((2, 64), {"rotation": 128}, "multiple of the rotation"),
        ((2, 64), {"rotation": 64}, "at most a block"),
        ((2, 64), {"rotation": 3}, "power of two"),
        ((2, 64), {"norm_weights": np.ones(63, "f")}, "one for each input"),
        ((2, 128), {"norm_weights": np.ones(64, "f"), "gated": 1}, "none for a gated"),
        ((2, 64), {"addend": np.ones(40, "f")}, "the shape of the result"),
        ((2, 64), {"bits": 5}, "4 or 8"),
        ((2, 64), {"bits": 8}, "weights: their shape"),
        ((2, 64), {"column_scales": (65,)}, "weights: their shape"),
        ((2, 64), {"column_scales": (0, 40)}, "one axis"),
        ((2, 64), {"block_scales": (2, 1, 32)}, "block_scales: their shape"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(run_operator, shape, change, cause):
    packed, _ = random_weights(np.random.default_rng(0), 4, 64, 40)
    attributes = dict(change)
    for name in set(change) & set(packed._fields):
        dtype = getattr(packed, name).dtype
        packed = packed._replace(**{name: np.ones(attributes.pop(name), dtype)})
    with pytest.raises(Exception, match=cause):
        multiply(run_operator, np.ones(shape, np.float32), packed, **attributes)
