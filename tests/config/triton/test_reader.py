import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlserver_onnx_openvino.config.triton.reader import read_pbtxt
from mlserver_onnx_openvino.core.errors import LoadError
from mlserver_onnx_openvino.loading.model_source import options_of
from tests.support.strategies import with_bytes_changed
from tests.support.triton_repository import CONFIGS, ROWS

DIAMOND = CONFIGS["diamond"].replace('label_filename: "pets.txt"', "")
QUEUE = "dynamic_batching { default_queue_policy { %s } }"


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        data = text if isinstance(text, bytes) else text.encode(encoding)
        (tmp_path / "config.pbtxt").write_bytes(data)
        return read_pbtxt(tmp_path / "config.pbtxt")

    return read_text


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("", {}),
        ("version_policy { all {} }", {"versions": "all"}),
        ("version_policy { specific { versions: [2, 5] } }", {"versions": ["2", "5"]}),
        ("instance_group [{ kind: KIND_CPU }]", {}),
        (
            "instance_group [{ count: 2 }, {}, { count: 9 passive: true }]",
            {"instances": 3},
        ),
        (QUEUE % "max_queue_size: 4", {"max_queue": 4}),
        (QUEUE % "default_timeout_microseconds: 1500", {"timeout": 0.0015}),
        (QUEUE % "default_timeout_microseconds: 1 timeout_action: DELAY", {}),
    ],
)
def test_fields_become_options(read, text, options):
    assert read(text).options == {"versions": {"latest": 1}} | options


def test_the_settings_beat_the_file(read):
    config = read("instance_group { count: 3 }" + QUEUE % "max_queue_size: 4")
    options = options_of({"max_queue": 7, "timeout": None}, config)
    assert (options.max_queue, options.instances) == (7, 3)
    assert options_of({"optimize_for": "latency"}, config).instances is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_any_editor_s_file_is_read(read, encoding, end):
    assert read(f"# é{end}max_batch_size: 3{end}", encoding).max_batch_size == 3


def test_only_fields_that_are_set_and_tune_are_listed_as_ignored(read):
    config = read(
        CONFIGS["tuned"]
        + """instance_group { kind: KIND_GPU gpus: 0 } model_warmup { name: "w" }
        parameters { key: "intra_op_thread_count" value { string_value: "1" } }
        model_transaction_policy { decoupled: false }"""
    )
    assert sorted(config.ignored) == [
        *("dynamic_batching.preferred_batch_size", "instance_group.gpus"),
        *("instance_group.kind", "model_warmup", "parameters"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sequence_batching {}", "sequence_batching would change"),
        ('input { name: "x" allow_ragged_batch: true }', "input.allow_ragged_batch"),
        ("batch_input { kind: BATCH_ELEMENT_COUNT }", "batch_input"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('model_repository_agents { agents { name: "x" } }', "model_repository_agents"),
        ("\nmax_batch_sise: 4", 'line 2, column 1: .* no field named "max_batch_sise"'),
        ("max_batch_size: 4 max_batch_size: 8", "multiple"),
        ("version_policy { latest {} }", "version_policy allows no version"),
        ('input { name: "x" data_type: TYPE_BF16 }', "input 'x': its data_type"),
        ('input { name: "x" dims: 4 reshape { shape: 3 } }', r"reshape \[4\] to \[3\]"),
        ('input { name: "x" dims: [-1, 2] reshape { shape: [2, -1] } }', "reshape"),
        ('output { name: "y" label_filename: "gone.txt" }', "cannot read .*gone.txt"),
        (ROWS + ROWS, "input 'x': it is listed twice"),
        (
            DIAMOND.replace('value: "left" } },', 'value: "l" } },'),
            "no step gives 'left'",
        ),
        (
            DIAMOND.replace('value: "right" } }\n        ]', 'value: "left" } } ]'),
            "two",
        ),
        (
            DIAMOND.replace('key: "x" value: "IN"', 'key: "x" value: "OUT"'),
            "each other",
        ),
        (DIAMOND.replace("data_type: TYPE_FP32", ""), "needs data_type and dims"),
    ],
)
def test_what_is_wrong_or_lacking_is_named(read, text, words):
    with pytest.raises(LoadError, match=words):
        read(text)


def test_steps_are_put_in_order_and_unneeded_ones_dropped(read):
    spare = '{ model_name: "spare" input_map { key: "x" value: "IN" } },'
    steps = read(DIAMOND.replace("step [", f"step [ {spare}")).steps
    found = [(step.model, step.version) for step in steps]
    assert found[2:] == [("product", None)]
    assert set(found[:2]) == {("specific", "1"), ("specific", None)}


@given(
    st.sampled_from([DIAMOND, CONFIGS["tuned"], CONFIGS["specific"]]).flatmap(
        lambda text: with_bytes_changed(text.encode())
    )
)
def test_any_damage_gives_options_or_a_load_error(read, data):
    with contextlib.suppress(LoadError):
        assert options_of({}, read(data)).max_queue >= 0
