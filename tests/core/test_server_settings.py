import pytest

from mlserver_onnx_openvino.core.server_settings import read_server_settings


@pytest.mark.parametrize(
    ("text", "expected"), [("stock", "stock"), (" Stock\n", "stock"), (" ", "fast")]
)
def test_case_and_spaces_do_not_matter(monkeypatch, text, expected):
    monkeypatch.setenv("MLSERVER_OPENVINO_SERVER", text)
    assert read_server_settings().server == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [("SERVER", "quick"), ("POLL_SECONDS", "-1"), ("POLL_SECONDS", "inf")],
)
def test_an_invalid_value_is_named_with_its_variable(monkeypatch, name, text):
    monkeypatch.setenv(f"MLSERVER_OPENVINO_{name}", text)
    with pytest.raises(ValueError, match=f"MLSERVER_OPENVINO_{name}: .*, got '{text}'"):
        read_server_settings()
