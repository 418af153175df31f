"""What to read first when MLServer is upgraded."""

import ast
from pathlib import Path

import pytest

from mlserver_onnx_openvino.mlserver_compat import contract

NAMES = [
    (owner, name)
    for owner, names in contract.PRIVATE_NAMES.items()
    for name in names.split()
]


@pytest.mark.parametrize(("owner", "name"), NAMES)
def test_mlserver_has_the_private_name(owner, name):
    assert contract.is_present(owner, name)


def test_a_missing_name_is_named(monkeypatch):
    monkeypatch.setitem(contract.PRIVATE_NAMES, "mlserver.server:MLServer", "_gone")
    with pytest.raises(RuntimeError, match=r"mlserver\.server\.MLServer\._gone"):
        contract.require_private_names()


def test_the_contract_lists_exactly_the_private_names_in_use():
    used = set()
    for path in Path(contract.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
                "self",
                "os",
            ):
                used.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "around":
                used.add(ast.literal_eval(node.args[1]))
    # MLServer reads some private names from the keys of a dict.
    for path in Path(contract.__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            for key in node.keys if isinstance(node, ast.Dict) else ():
                if isinstance(key, ast.Constant) and str(key.value).isidentifier():
                    used.add(str(key.value))
    private = {name for name in used if name[0] == "_" and name[1:2] != "_"}
    assert private == {name for _, name in NAMES}
