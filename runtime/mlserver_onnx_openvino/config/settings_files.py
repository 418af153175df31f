"""Reads and merges model-settings.json files, in any encoding that editors use."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import LoadError
from .files import read_text

SETTINGS_FILE = "model-settings.json"
OUR_RUNTIME = "mlserver_onnx_openvino.OpenVINOModel"

Values = dict[str, Any]


def names_our_runtime(implementation: object) -> bool:
    return implementation in (OUR_RUNTIME, "mlserver_onnx_openvino.model.OpenVINOModel")


def is_for_us(values: Values) -> bool:
    default = os.environ.get("MLSERVER_MODEL_IMPLEMENTATION") or OUR_RUNTIME
    return names_our_runtime(values.get("implementation", default))


def read_settings(path: Path) -> Values:
    try:
        # Numbers stay as written, because version 1.10 is not version 1.1.
        values = json.loads(read_text(path), parse_float=_NumberWithText)
    except json.JSONDecodeError as error:
        location = f"{path}, line {error.lineno}, column {error.colno}"
        raise LoadError(f"{location}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise LoadError(f"{path}, line 1: it is nested too deeply") from None
    except ValueError as error:  # A number has too many digits.
        raise LoadError(f"{path}, line 1: {error}") from None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(values, dict):
        raise LoadError(f"{path}, line 1: expected a JSON object")
    parameters = _member(path, values, "parameters", dict) or {}
    extra = _member(path, parameters, "extra", dict) or {}
    _member(path, parameters, "uri", str)
    for holder, key in ((values, "name"), (parameters, "version")):
        if key in holder:
            holder[key] = _as_text(holder[key])
            _member(path, holder, key, str)
    if isinstance(extra.get("versions"), list):
        extra["versions"] = [_as_text(version) for version in extra["versions"]]
    plain: Values = json.loads(json.dumps(values))
    return plain


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Values:
    result = dict(base)
    for key, value in over.items():
        under = result.get(key)
        if isinstance(value, dict) and isinstance(under, dict):
            # Options of one type of pipeline mean nothing to another.
            same_type = value.get("type", under.get("type")) == under.get("type")
            value = merged(under, value) if same_type else value
        result[key] = value
    return result


def parameter(values: Values, key: str) -> Any:
    return (values.get("parameters") or {}).get(key)


class _NumberWithText(float):
    """A JSON number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_text(value: object) -> object:
    if isinstance(value, _NumberWithText):
        return value.text
    return str(value) if type(value) is int else value


def _member(path: Path, holder: Values, key: str, kind: type) -> Any:
    value = holder.get(key)
    if value is not None and not isinstance(value, kind):
        lines = read_text(path).splitlines()
        line = next((n for n, text in enumerate(lines, 1) if f'"{key}"' in text), 1)
        expected = "an object" if kind is dict else "a string"
        raise LoadError(f"{path}, line {line}: expected {expected} as {key}")
    return value
