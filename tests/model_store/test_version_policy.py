"""The `versions` setting, where it comes from the environment."""

import pytest

from mlserver_onnx_openvino.model_store import version_policy
from mlserver_onnx_openvino.model_store.catalogue import Catalogue
from tests.support import graphs


@pytest.fixture
def scan(tmp_path):
    for version in "123":
        graphs.save(tmp_path / "add" / version, graphs.adder(1))
    version_policy.extra_from_environment.cache_clear()
    yield Catalogue(tmp_path).scan
    version_policy.extra_from_environment.cache_clear()


def test_the_environment_is_read_once_and_not_at_each_poll(scan, monkeypatch):
    for setting in ('{"versions": ["1", "3"]}', '{"versions": ["2"]}'):
        monkeypatch.setenv("MLSERVER_MODEL_EXTRA", setting)
        allowed, _ = version_policy.allowed_versions(scan()["add"])
        assert [entry.version for entry in allowed] == ["3", "1"]
