import pytest

from mlserver_onnx_openvino.core.server_settings import (
    misspelt_variables,
    read_server_settings,
)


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


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("API_KEY", " ", "API_KEY: it is blank"),
        ("API_KEY", "sécret", "API_KEY: expected printable ASCII[^é]*$"),
        ("TLS_CERT", "cert.pem", "set both"),
        ("MODEL_CONTROL", "never", "MODEL_CONTROL: .*got 'never'"),
    ],
)
def test_a_switch_is_never_ignored(monkeypatch, name, text, message):
    monkeypatch.setenv(f"MLSERVER_OPENVINO_{name}", text)
    with pytest.raises(ValueError, match=message):
        read_server_settings()


def test_a_key_is_read_from_mlserver_s_env_file_and_does_not_print(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("MLSERVER_DEBUG=1\nMLSERVER_OPENVINO_API_KEY=AbC")
    settings = read_server_settings()
    assert settings.api_key.get_secret_value() == "AbC"
    assert "AbC" not in repr(settings)


def test_a_misspelt_variable_is_found(monkeypatch):
    for name in ("APIKEY", "SERVICE_PORT", "MAX_REQUEST_BYTES"):
        monkeypatch.setenv(f"MLSERVER_OPENVINO_{name}", "1")
    assert misspelt_variables() == {
        "MLSERVER_OPENVINO_APIKEY": "MLSERVER_OPENVINO_API_KEY"
    }
