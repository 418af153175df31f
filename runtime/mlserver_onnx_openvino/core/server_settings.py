"""The server's own settings, which come from environment variables."""

from typing import Annotated, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from np_gzip_core.limits import max_request_bytes

_PREFIX = "MLSERVER_OPENVINO_"


class ServerSettings(BaseSettings):
    """Each field's variable is its name in capitals, after the prefix.

    The request size limit is not here, because the codec has to read it without us.
    """

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, frozen=True, allow_inf_nan=False
    )

    server: Literal["fast", "stock"] = "fast"
    poll_seconds: Annotated[float, Field(ge=0)] = 2

    @field_validator("*", mode="before")
    @classmethod
    def _normalise(cls, value: object, field: ValidationInfo) -> object:
        """Case and surrounding spaces do not matter, and a blank means the default."""
        if not isinstance(value, str):
            return value
        return value.strip().lower() or cls.model_fields[str(field.field_name)].default


def read_server_settings() -> ServerSettings:
    """Raises a `ValueError` that names the variable, if one has an invalid value."""
    max_request_bytes()
    try:
        return ServerSettings()
    except ValidationError as error:
        first = error.errors()[0]
        variable = f"{_PREFIX}{first['loc'][0]}".upper()
        raise ValueError(
            f"{variable}: {first['msg']}, got {first['input']!r}"
        ) from None
