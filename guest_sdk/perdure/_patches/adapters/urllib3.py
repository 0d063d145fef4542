"""Patches urllib3 and `requests`, which uses it. Their connection classes derive from those of `http.client`."""

import functools
import os
import sys
from typing import Any

from perdure._patches.adapters import stdlib
from perdure._runtime.http_exchange import Error
from perdure._runtime.http_stream import requested_mode

_PLAIN_OPTIONS = ("host", "port", "timeout", "blocksize", "proxy", "proxy_config")


def patch_connection(module: Any) -> None:
    """Patch `urllib3.connection`."""
    read_response = module.HTTPConnection.getresponse
    exceptions = sys.modules["urllib3.exceptions"]

    def getresponse(connection: Any) -> Any:
        is_preloaded = connection._response_options and connection._response_options.preload_content
        try:
            with requested_mode.set("whole" if is_preloaded else requested_mode.get()):
                return read_response(connection)
        except OSError as error:
            if not isinstance(cause := error.__cause__, Error):
                raise
            if cause.kind == "tls":
                raise exceptions.SSLError(str(cause)) from cause
            if cause._cause == "unknown-name":
                raise exceptions.NameResolutionError(connection.host, connection, error) from cause
            if cause.kind == "connect" and cause._cause == "timeout":
                raise exceptions.ConnectTimeoutError(connection, str(cause)) from cause
            if cause._cause == "write-timeout":
                raise exceptions.ProtocolError("Connection aborted.", error) from cause
            if isinstance(error, ConnectionRefusedError):
                raise exceptions.NewConnectionError(connection, str(cause)) from cause
            raise

    class HTTPSConnection(module.HTTPConnection):  # type: ignore[misc]
        default_port = 443
        is_verified = True  # The host verifies every certificate, whatever the options say.

        def __init__(self, *args: Any, **options: Any) -> None:
            if options.get("cert_file"):
                raise exceptions.SSLError(stdlib.NO_CERTIFICATE)
            if options.get("assert_fingerprint"):
                raise exceptions.SSLError(stdlib.NO_TLS_OPTIONS)
            super().__init__(*args, **{name: options[name] for name in _PLAIN_OPTIONS if name in options})
            self._authorities = stdlib.read_authorities(options.get("ca_certs"), options.get("ca_cert_dir"))
            if (context := options.get("ssl_context")) and (trusted := context._get_authorities()) is not None:
                self._authorities = f"{self._authorities or ''}\n{trusted}"
            if data := options.get("ca_cert_data"):
                text = data if isinstance(data, str) else data.decode("ascii", "ignore")
                self._authorities = f"{self._authorities or ''}\n{text}"

    module.HTTPConnection._will_decompress = True
    module.HTTPConnection.connect = stdlib.attach_socket
    module.HTTPConnection.getresponse = getresponse
    module.HTTPSConnection = module.VerifiedHTTPSConnection = HTTPSConnection


def patch_pool(module: Any) -> None:
    """Disable pooling in `urllib3.connectionpool`, whose log records, and so clock reads, depend on the pool's
    contents.
    """
    module.HTTPConnectionPool._get_conn = lambda pool, timeout=None: pool._new_conn()
    module.HTTPConnectionPool._put_conn = lambda pool, connection: None


def patch_requests(adapters: Any) -> None:
    """Patch `requests.adapters`, so that `verify=True` means the host's trust store and `stream` is obeyed."""
    configure_pool, send = adapters.HTTPAdapter.cert_verify, adapters.HTTPAdapter.send

    def cert_verify(adapter: Any, pool: Any, url: str, verify: Any, cert: Any) -> None:
        configure_pool(adapter, pool, url, False, cert)
        if isinstance(verify, str | os.PathLike):
            pool.ca_certs = verify

    @functools.wraps(send)
    def send_with_mode(adapter: Any, request: Any, stream: bool = False, *args: Any, **options: Any) -> Any:
        with requested_mode.set("streamed" if stream else "whole"):
            return send(adapter, request, stream, *args, **options)

    adapters.HTTPAdapter.cert_verify, adapters.HTTPAdapter.send = cert_verify, send_with_mode
