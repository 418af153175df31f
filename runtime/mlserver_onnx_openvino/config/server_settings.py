"""The server's own settings, which come from environment variables."""

import difflib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal, Self

from dotenv import dotenv_values
from pydantic import (
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from np_gzip_core.limits import SETTING, max_request_bytes

from ..core.resources import available_cpus, memory_limit
from ..core.validation import first_violation

PREFIX = "MLSERVER_OPENVINO_"
# A blank value most likely means that a secret failed to mount.
_NEVER_BLANK = ("api_key", "tls_cert", "tls_key")
_MAX_HEAD_SECONDS = 10
_MAX_FRONTENDS = 16
_FRONTEND_BYTES = 100_000_000
_ENV_FILE = ".env"
_MISSPELLING_SIMILARITY = 0.88
# Each pod gets such variables for each Service, such as one named mlserver-openvino.
_KUBERNETES_VARIABLE = re.compile(
    r"^\w+_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT_\d+_\w+=|PORT=(tcp|udp|sctp)://)"
)


def _users_cache() -> str:
    """Returns the default folder, or "" for a user without a home directory."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return f"{folder}/mlserver-onnx-openvino" if os.path.isabs(folder) else ""


class ServerSettings(BaseSettings):
    """Each field's variable is its name in capitals, after the prefix.

    The request size limit is not here, because the codec has to read it without us.
    """

    # MLServer reads its own variables from that file too.
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=_ENV_FILE,
        extra="ignore",
        frozen=True,
        allow_inf_nan=False,
    )

    server: Literal["fast", "stock"] = "fast"
    # None leaves it to `frontend_count`.
    frontends: Annotated[int, Field(ge=1, le=64)] | None = None
    poll_seconds: Annotated[float, Field(ge=0)] = 2
    client_timeout_seconds: Annotated[float, Field(ge=1)] = 60
    drain_seconds: Annotated[float, Field(ge=1, le=86400)] = 60
    drain_delay_seconds: Annotated[float, Field(ge=0, le=3600)] = 0
    api_key: SecretStr | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    # None leaves it to `allows_model_control`.
    model_control: bool | None = None
    exit_on_error: bool = True
    # Empty turns the cache off.
    cache_dir: str = Field(default_factory=_users_cache)
    cache_bytes: Annotated[int, Field(ge=0)] = 10 << 30

    @property
    def head_timeout_seconds(self) -> float:
        """How long a request's line and headers may take to arrive."""
        return min(self.client_timeout_seconds, _MAX_HEAD_SECONDS)

    def frontend_count(self) -> int:
        """Returns the number of front ends: one a CPU, within a tenth of the memory."""
        if sys.platform != "linux":
            return 1
        affordable = 1 + memory_limit() // 10 // _FRONTEND_BYTES
        return self.frontends or min(available_cpus(), affordable, _MAX_FRONTENDS)

    def allows_model_control(self, loads_at_start: bool) -> bool:
        """Returns whether callers may load and unload models.

        By default they may if there is an API key, or if no model loads at the start.
        """
        if self.model_control is None:
            return self.api_key is not None or not loads_at_start
        return self.model_control

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: object, field: ValidationInfo) -> object:
        """Case and surrounding spaces do not matter, and a blank means the default."""
        if not isinstance(value, str):
            return value
        if field.field_name == "cache_dir":
            return os.path.expanduser(value.strip())
        if field.field_name not in _NEVER_BLANK:
            default = cls.model_fields[str(field.field_name)].default
            return value.strip().lower() or default
        if not (text := value.strip()):
            raise ValueError("it is blank. Give it a value, or unset it")
        if field.field_name == "api_key" and not (
            text.isascii() and text.isprintable()
        ):
            raise ValueError("expected printable ASCII, as it has to fit in a header")
        return text

    @model_validator(mode="after")
    def _tls_needs_both(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError(
                f"set both {PREFIX}TLS_CERT and {PREFIX}TLS_KEY, or neither"
            )
        return self


def read_server_settings() -> ServerSettings:
    """Raises a `ValueError` that names the variable, if it is unknown or invalid."""
    _refuse_unknown_variables()
    max_request_bytes()
    try:
        return ServerSettings()
    except ValidationError as error:
        name, _, problem, got = first_violation(error)
        if not name:
            raise ValueError(problem) from None
        if got and name not in _NEVER_BLANK:
            problem += f", {got}"
        raise ValueError(f"{PREFIX}{name.upper()}: {problem}") from None


@functools.cache
def server_settings() -> ServerSettings:
    """Returns the settings as they were when this process first needed them."""
    return read_server_settings()


def _refuse_unknown_variables() -> None:
    """A misspelt key or certificate would leave the server open."""
    known = [PREFIX + name.upper() for name in ServerSettings.model_fields]
    in_file = dotenv_values(_ENV_FILE) if os.path.isfile(_ENV_FILE) else {}
    for variable, value in {**in_file, **os.environ}.items():
        name = variable.upper()
        if name == SETTING and (variable != SETTING or SETTING not in os.environ):
            raise ValueError(
                f"{SETTING} is read only from the environment, in capitals"
            )
        if name in (*known, SETTING) or _KUBERNETES_VARIABLE.search(f"{name}={value}"):
            continue
        nearest = difflib.get_close_matches(
            name, [*known, SETTING], 1, _MISSPELLING_SIMILARITY
        )
        if name.startswith(PREFIX) or (nearest and name.startswith("MLSERVER")):
            advice = f"Did you mean {nearest[0]}?" if nearest else "Unset it"
            raise ValueError(f"{variable!r} is not a setting. {advice}")
