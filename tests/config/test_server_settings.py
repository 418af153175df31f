import pytest

from mlserver_onnx_openvino.config.server_settings import read_server_settings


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


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("MLSERVER_OPENVINO_APIKEY", "mean MLSERVER_OPENVINO_API_KEY"),
        ("MLSERVER_ONNX_OPENVINO_API_KEY", "mean MLSERVER_OPENVINO_API_KEY"),
        ("mlserver_openvino_tls_crt", "mean MLSERVER_OPENVINO_TLS_CERT"),
        ("MLSERVER_OPENVINO_PORT", "Unset it"),
    ],
)
@pytest.mark.parametrize("is_in_file", [False, True])
def test_an_unknown_variable_is_an_error(
    monkeypatch, tmp_path, name, advice, is_in_file
):
    monkeypatch.chdir(tmp_path)
    if is_in_file:
        (tmp_path / ".env").write_text(f"{name}=secret")
    else:
        monkeypatch.setenv(name, "secret")
    with pytest.raises(ValueError, match=f"'{name}' is not a setting. .*{advice}"):
        read_server_settings()


@pytest.mark.parametrize("service", ["MLSERVER_OPENVINO", "MLSERVER_OPENVINO_API"])
def test_the_variables_of_a_kubernetes_service_are_not_ours(monkeypatch, service):
    address = "tcp://10.0.0.1:80"
    for suffix, value in [
        *[("SERVICE_HOST", "10.0.0.1"), ("SERVICE_PORT", "80"), ("PORT", address)],
        *[("SERVICE_PORT_HTTP", "80"), ("PORT_80_TCP", address)],
        *[("PORT_80_TCP_PROTO", "tcp"), ("PORT_80_TCP_PORT", "80")],
    ]:
        monkeypatch.setenv(f"{service}_{suffix}", value)
    assert read_server_settings().api_key is None


@pytest.mark.parametrize(
    ("variables", "loads_at_start", "is_allowed"),
    [
        ({}, True, False),
        ({}, False, True),
        ({"API_KEY": "k"}, True, True),
        ({"MODEL_CONTROL": "true"}, True, True),
        ({"MODEL_CONTROL": "false", "API_KEY": "k"}, False, False),
    ],
)
def test_who_may_load_and_unload(monkeypatch, variables, loads_at_start, is_allowed):
    for name, value in variables.items():
        monkeypatch.setenv(f"MLSERVER_OPENVINO_{name}", value)
    assert read_server_settings().allows_model_control(loads_at_start) == is_allowed
