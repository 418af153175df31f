"""Decides which requests may share what a generator keeps between requests.

`cached_tokens` and the speed of a reply show whether a prompt was sent before. So by
default, only the requests of one caller share cached prefixes and compiled schemas.
"""

import secrets

from ...core.caller import Caller, digest
from .parameters import GenerationParameters


def cache_scope(
    parameters: GenerationParameters, caller: Caller | None, is_shared: bool
) -> bytes:
    """Requests share cache entries only if their scopes are equal.

    `is_shared` is for callers who trust each other. A request without a `caller` comes
    from this program itself.
    """
    salts = (parameters.cache_salt, parameters.prompt_cache_key)
    if is_shared:
        return digest(salts)
    names = (parameters.user, parameters.safety_identifier)
    users = sorted({str(name) for name in names if name not in (None, "")})
    if caller is None:
        return digest(salts, users)
    if users or any(salts):
        return digest(salts, users, caller.credential)
    if caller.address is None:
        return secrets.token_bytes()
    return digest(salts, caller.credential, caller.address)
