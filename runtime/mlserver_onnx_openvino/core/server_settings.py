"""The server's own settings, which come from environment variables."""

import difflib
import functools
import os
from pathlib import Path
from typing import Annotated, Literal, Self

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

PREFIX = "MLSERVER_OPENVINO_"
# A blank is far likelier to be a secret that failed to mount than a wish to do without.
_NEVER_BLANK = ("api_key", "tls_cert", "tls_key")
_LONGEST_HEAD_SECONDS = 10


class ServerSettings(BaseSettings):
    """Each field's variable is its name in capitals, after the prefix.

    The request size limit is not here, because the codec has to read it without us.
    """

    # MLServer reads its own variables from that file too.
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        extra="ignore",
        frozen=True,
        allow_inf_nan=False,
    )

    server: Literal["fast", "stock"] = "fast"
    poll_seconds: Annotated[float, Field(ge=0)] = 2
    client_timeout_seconds: Annotated[float, Field(ge=1)] = 60
    drain_seconds: Annotated[float, Field(ge=1, le=86400)] = 60
    drain_delay_seconds: Annotated[float, Field(ge=0, le=3600)] = 0
    api_key: SecretStr | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    model_control: bool = True
    exit_on_error: bool = True

    @property
    def head_timeout_seconds(self) -> float:
        """How long a request's line and headers may take to arrive."""
        return min(self.client_timeout_seconds, _LONGEST_HEAD_SECONDS)

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: object, field: ValidationInfo) -> object:
        """Case and surrounding spaces do not matter, and a blank means the default."""
        if not isinstance(value, str):
            return value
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
    """Raises a `ValueError` that names the variable, if one has an invalid value."""
    max_request_bytes()
    try:
        return ServerSettings()
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise ValueError(problem) from None
        name = str(first["loc"][0])
        got = "" if name in _NEVER_BLANK else f", got {first['input']!r}"
        raise ValueError(f"{PREFIX}{name.upper()}: {problem}{got}") from None


@functools.cache
def server_settings() -> ServerSettings:
    """As they were when this process first needed them."""
    return read_server_settings()


def misspelt_variables() -> dict[str, str]:
    """The environment's variables that are nearly one of ours, with the right name."""
    known = [name.upper() for name in ServerSettings.model_fields]
    known.append(SETTING.removeprefix(PREFIX))
    found = {}
    for variable in os.environ:
        name = variable.upper().removeprefix(PREFIX)
        if name != variable.upper() and name not in known:
            for nearest in difflib.get_close_matches(name, known, n=1, cutoff=0.8):
                found[variable] = PREFIX + nearest
    return found
