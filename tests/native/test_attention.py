"""Our attention, beside a reference in NumPy."""

import numpy as np
import pytest

from mlserver_onnx_openvino.graph.fused import hadamard
from mlserver_onnx_openvino.native.library import ATTENTION
from mlserver_onnx_openvino.native.pages import PAGE_TOKENS, bytes_per_head


class Case:
    """A random layer, with a few sequences whose pages lie anywhere in the cache."""

    def __init__(self, seed):
        random = self.random = np.random.default_rng(seed)
        cached_heads = int(random.integers(1, 4))
        self.size = int(random.choice([random.integers(1, 100), 64, 128, 256]))
        self.form = {
            "heads": cached_heads * int(random.choice([1, 2, 7])),
            "cached_heads": cached_heads,
            "first_head": int(random.integers(3)),
            "window": int(random.choice([-1, -1, 1, random.integers(2, 300)])),
            "scale": self.size**-0.5,
            "soft_cap": float(random.choice([0, 0, 2])),
        }
        lengths = random.integers(1, [600, 70, 20])
        width = (self.form["heads"] + 2 * cached_heads) * self.size
        self.qkv = [random.normal(size=(n, width)).astype(np.float32) for n in lengths]
        half = random.choice([0, self.size // 4, self.size // 2])
        angles = random.uniform(0, 7, (600, half)).astype(np.float32)
        self.tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
        pages = -(-max(lengths) // PAGE_TOKENS)
        self.page_table = random.permutation(3 * pages).reshape(3, -1).astype(np.int32)

    def new_cache(self):
        """Its bytes are those of NaNs, as a page may have held anything."""
        heads = self.form["first_head"] + self.form["cached_heads"]
        shape = (self.page_table.size, heads, PAGE_TOKENS * bytes_per_head(self.size))
        return np.full(shape, 255, np.uint8)

    def inputs(self, cache, tokens):
        """Each token is a sequence and a position."""
        sequences, positions = np.array(tokens, np.int32).T.copy()
        return {
            "qkv": np.array([self.qkv[sequence][at] for sequence, at in tokens]),
            "cache": cache,
            "page_table": self.page_table,
            "sequences": sequences,
            "positions": positions,
            **self.tables,
        }

    def reference(self, sequence):
        form = self.form
        length = len(self.qkv[sequence])
        heads = self.qkv[sequence].reshape(length, -1, self.size).swapaxes(0, 1)
        bounds = np.cumsum([form["heads"], form["cached_heads"]])
        queries, keys, values = np.split(heads.astype(np.float64), bounds)
        group = form["heads"] // form["cached_heads"]
        keys = in_8_bits(self.rotary(keys)).repeat(group, 0)
        scores = in_8_bits(self.rotary(queries)) @ keys.swapaxes(1, 2) * form["scale"]
        if cap := form["soft_cap"]:
            scores = cap * np.tanh(scores / cap)
        distances = np.subtract.outer(np.arange(length), np.arange(length))
        is_seen = distances >= 0
        if form["window"] > 0:
            is_seen &= distances < form["window"]
        weights = np.where(is_seen, np.exp(scores), 0)
        weights /= weights.sum(-1, keepdims=True)
        result = weights @ in_8_bits(values).repeat(group, 0)
        return result.swapaxes(0, 1).reshape(length, -1)

    def rotary(self, x):
        cos, sin = (table[: x.shape[1]] for table in self.tables.values())
        low, high, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], -1)
        return np.concatenate(
            [low * cos - high * sin, high * cos + low * sin, rest], -1
        )


def in_8_bits(x):
    """Returns what the rounding leaves of these queries, keys or values."""
    size = x.shape[-1]
    width = size + -size % 16
    block = width & -width
    rotation = np.kron(np.eye(width // block), hadamard(block))[:size]
    rotated = x @ rotation
    steps = np.abs(rotated).max(-1, keepdims=True) / 127
    return np.rint(rotated / steps) * steps @ rotation.T


@pytest.mark.parametrize("seed", range(30))
def test_it_equals_the_reference_however_the_tokens_are_split(run_operator, seed):
    case = Case(seed)
    tokens = [(n, at) for n, qkv in enumerate(case.qkv) for at in range(len(qkv))]
    inputs = case.inputs(case.new_cache(), tokens)
    at_once = run_operator(ATTENTION, inputs, **case.form)
    errors = np.abs(at_once - np.concatenate([case.reference(n) for n in range(3)]))
    # A near tie may round a rare entry to the next level.
    assert errors.mean() < 2e-5 and errors.max() < 0.03

    # Now each sequence is cut into three pieces, and a run has one piece of each.
    cuts = [np.sort(case.random.integers(len(qkv) + 1, size=2)) for qkv in case.qkv]
    pieces = np.array([np.searchsorted(cuts[n], at, "right") for n, at in tokens])
    cache = case.new_cache()
    for piece in np.unique(pieces):
        inputs = case.inputs(cache, np.array(tokens)[pieces == piece])
        actual = run_operator(ATTENTION, inputs, threads=1, **case.form)
        assert np.array_equal(actual, at_once[pieces == piece])
    assert (cache[:, : case.form["first_head"]] == 255).all()


def test_a_nan_reaches_the_tokens_that_attend_to_it_and_no_others(run_operator):
    case = Case(1)
    case.form["window"] = 2
    case.qkv[0][2] = np.nan
    inputs = case.inputs(case.new_cache(), [(0, at) for at in range(6)])
    is_nan = np.isnan(run_operator(ATTENTION, inputs, **case.form))
    assert is_nan[2:4].all() and not is_nan[[0, 1, 4, 5]].any()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qkv", lambda x: x[:, 1:], "qkv: expected"),
        ("qkv", lambda x: x[1:], "one for each token"),
        ("qkv", lambda x: np.tile(x, 20_000), "heads are too large"),
        ("cache", lambda x: x[:, :, 4:], "size of a head"),
        ("cache", lambda x: x[:, 1:], "lacks this layer's heads"),
        ("cache", lambda x: x[1:], "outside the cache"),
        ("page_table", lambda x: x - 1, "outside the cache"),
        ("page_table", lambda x: x[0], "two axes"),
        ("page_table", lambda x: x[:, :0], "has no page"),
        ("sequences", lambda x: x + 3, "outside the page table"),
        ("sequences", lambda x: x - 1, "outside the page table"),
        ("positions", lambda x: x - 1, "has no page"),
        ("positions", lambda x: x + (2**31 - 2), "has no page"),
        ("positions", lambda x: x + 1, "past the rotary tables"),
        ("positions", lambda x: x[1:], "one for each token"),
        ("sin", lambda x: x[1:], "two tables"),
        ("cached_heads", lambda _: 0, "a multiple of cached_heads"),
        ("first_head", lambda _: -1, "out of range"),
        ("window", lambda _: 0, "window: expected"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(run_operator, name, change, cause):
    case = Case(1)
    case.tables = dict.fromkeys(case.tables, np.ones((2, 1), np.float32))
    inputs = case.inputs(case.new_cache(), [(0, 0), (0, 1)])
    values = inputs if name in inputs else case.form
    values[name] = change(values[name])
    with pytest.raises(Exception, match=cause):
        run_operator(ATTENTION, inputs, **case.form)
    assert (inputs["cache"] == 255).all()
