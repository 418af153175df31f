"""The server's certificate, in the forms that Python's and grpcio's servers take."""

import ssl
from pathlib import Path
from typing import Any

import grpc

from ..config.server_settings import PREFIX


class Certificate:
    """A certificate and its key.

    If the files are unusable, `ValueError` names the variable.
    """

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain = chain
        self._key = key
        try:
            self._pair = key.read_bytes(), chain.read_bytes()
            self.for_grpc()
        except (ssl.SSLError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            raise ValueError(
                f"{PREFIX}TLS_CERT and {PREFIX}TLS_KEY: expected a certificate and its "
                f"unencrypted key, both in PEM ({cause})"
            ) from None
        except OSError as error:
            variable = "TLS_KEY" if error.filename == str(key) else "TLS_CERT"
            raise ValueError(
                f"{PREFIX}{variable}: cannot read {error.filename}: {error.strerror}"
            ) from None

    def for_rest(self, has_http2: bool = True) -> ssl.SSLContext:
        # HTTP/1.1 comes first, as it is the cheaper of the two here.
        return self._context(["http/1.1", "h2"] if has_http2 else ["http/1.1"])

    def for_grpc(self) -> ssl.SSLContext:
        return self._context(["h2"])

    def _context(self, protocols: list[str]) -> ssl.SSLContext:
        """Returns a context that offers `protocols` by ALPN, and refuses TLS before
        1.2.
        """
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Without a password, OpenSSL would ask for one on the terminal and wait.
        context.load_cert_chain(self._chain, self._key, password="")
        context.set_alpn_protocols(protocols)
        return context

    def grpc_credentials(self) -> Any:
        return grpc.ssl_server_credentials([self._pair])
