"""Turns the options of `serve` into the settings of its server and of its models."""

import argparse
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from np_gzip_core.limits import SETTING

from ...config.files import read_text
from ...config.server_settings import PREFIX, ServerSettings, read_server_settings
from ...config.settings import ModelOptions, parse_options
from ...config.settings_files import Values, merged, parameter
from ...core.errors import LoadError, unknown_key
from ...mlserver_compat.launch import MLSERVER_KEYS, MODEL_KEYS
from ...tasks.registry import TASKS

_ADDRESS_KEYS = ("host", "http_port", "grpc_port", "metrics_port")
_OUR_SERVER_KEYS = (*ServerSettings.model_fields, SETTING.removeprefix(PREFIX).lower())
_PIPELINE_KEYS = [
    key for task in TASKS.values() for key in task.options_type.model_fields
]


@dataclass
class Overrides:
    """What the command line says. It overrides any file and the environment."""

    # These are keys of settings.json, and of model-settings.json.
    server: Values = field(default_factory=dict)
    model: Values = field(default_factory=dict)
    # Our own settings of the server are environment variables.
    variables: dict[str, str] = field(default_factory=dict)

    def set(self, key: str, text: str) -> None:
        """Applies one `--set`. The key's name says which kind of setting it is."""
        first, *inner = key.removeprefix("parameters.extra.").split(".")
        value = _value_of(text)
        for name in reversed(inner):
            value = {name: value}
        if first in ModelOptions.model_fields:
            self.set_option(first, value)
        elif key in _OUR_SERVER_KEYS:
            self.variables[PREFIX + key.upper()] = text
        elif first in MODEL_KEYS:
            self.model = merged(self.model, {first: value})
        elif first in MLSERVER_KEYS:
            self.server = merged(self.server, {first: value})
        elif key in _PIPELINE_KEYS:
            raise LoadError(f"--set: {key!r} is a task's option: set pipeline.{key}")
        else:
            known = [*ModelOptions.model_fields, *_OUR_SERVER_KEYS]
            raise LoadError(
                unknown_key("--set", key, [*known, *MODEL_KEYS, *MLSERVER_KEYS])
            )

    def set_option(self, key: str, value: Any) -> None:
        options = parameter(self.model, "extra") or {}
        if isinstance(value, dict) and isinstance(options.get(key), dict):
            value = options[key] | value
        self.model["parameters"] = {"extra": options | {key: value}}

    def export_variables(self) -> None:
        os.environ.update(self.variables)
        try:
            read_server_settings()
        except ValueError as error:
            raise LoadError(str(error)) from None


def overrides_from(options: argparse.Namespace) -> Overrides:
    overrides = Overrides()
    for key, text in options.set:
        overrides.set(key, text)
    for key in _ADDRESS_KEYS:
        if (value := getattr(options, key)) is not None:
            overrides.server[key] = value
    if options.api_key is not None:
        overrides.set("api_key", options.api_key)
    if names := options.served_model_name:
        # A name in a URL cannot have a slash, but an alias can.
        name = names[0].rstrip("/").rpartition("/")[2]
        if not name:
            raise LoadError(f"--served-model-name: expected a name, got {names[0]!r}")
        overrides.variables["MLSERVER_MODEL_NAME"] = name
        overrides.set_option("aliases", [each for each in names if each != name])
    if options.max_model_len:
        overrides.set_option("pipeline", {"max_length": options.max_model_len})
    if options.truncate:
        overrides.set_option("pipeline", {"truncate": True})
    if options.chat_template is not None:
        template = _chat_template(options.chat_template)
        overrides.set_option("pipeline", {"chat_template": template})
    # A wrong value is refused now, and not after a long download.
    parse_options(ModelOptions, parameter(overrides.model, "extra"), "--set")
    return overrides


def _value_of(text: str) -> Any:
    """A value is JSON, or else a text."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _chat_template(argument: str) -> str:
    """As in vLLM, the argument is a file, or the template itself."""
    if "{{" in argument or "{%" in argument:
        return argument
    try:
        return read_text(Path(argument))
    except OSError as error:
        raise LoadError(
            f"--chat-template: cannot read {argument}: {error.strerror}"
        ) from None
