"""Patches `http.client` and `urllib.request`, so that a connection writes to a `HostSocket` instead of a socket."""

import contextlib
import errno
import functools
import io
import os
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from perdure._runtime.http_exchange import Error, LibraryOptions, RawResponse, Request
from perdure._runtime.http_stream import Body, open_response, requested_mode

_UNSENT_ERROR_KINDS = ("invalid", "denied", "connect", "tls")
NO_PROXY = "an agent cannot choose a proxy or a local socket: the host makes the connection"
NO_CERTIFICATE = "an agent cannot present a client certificate: the host makes the connection"
NO_TLS_OPTIONS = "an agent cannot pin a certificate's fingerprint: name a CA file, as in verify='ca.pem'"
_NO_SOCKETS = "an agent has no sockets and cannot look up names: use HTTP, perdure.websocket or an @activity"
# Libraries pass these copies of the public authorities by default. The host's trust store takes their place.
_DEFAULT_CA_BUNDLES = ("/certifi/cacert.pem", "/botocore/cacert.pem", "/stripe/data/ca-certificates.crt")

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def read_authorities(*paths: str | os.PathLike[str] | None) -> str | None:
    """Return the PEM in these CA files and directories, or None to use the host's trust store.

    A path that cannot be read adds nothing. The host reports that, as the request's recorded outcome.
    """
    if all(os.fspath(path).endswith(_DEFAULT_CA_BUNDLES) for path in paths if path):
        return None
    texts = []
    for path in filter(None, paths):
        # OpenSSL finds the certificates of a directory by names such as 5ed36f99.0.
        files = sorted(Path(path).glob("*.[0-9]")) if os.path.isdir(path) else [Path(path)]
        for file in files:
            with contextlib.suppress(OSError):
                texts.append(file.read_text("ascii", "ignore"))
    return "\n".join(texts)


def _get_seconds(timeout: object) -> float | None:
    # Each library has a sentinel of its own for the default.
    return timeout if isinstance(timeout, int | float) else sys.modules["socket"].getdefaulttimeout()


def _convert_error(error: Error) -> Exception:
    """Return the exception that `http.client` raises on a socket in the same situation."""
    client, socket, message = sys.modules["http.client"], sys.modules["socket"], str(error)
    converted: Exception
    if error.kind == "timeout" or error._cause == "timeout":
        converted = TimeoutError(message)
    elif error._cause == "unknown-name":
        converted = socket.gaierror(socket.EAI_NONAME, message)
    elif error.kind in _UNSENT_ERROR_KINDS:
        converted = ConnectionRefusedError(errno.ECONNREFUSED, message)
    elif error._cause == "reset":
        converted = ConnectionResetError(errno.ECONNRESET, message)
    elif error._cause == "malformed":
        converted = client.BadStatusLine(message)
    else:
        converted = (client.RemoteDisconnected if error.kind == "lost" else client.HTTPException)(message)
    return converted


class _ResponseReader(io.RawIOBase):
    """A response as the bytes that a socket would deliver: its head, and then its body with the framing it names."""

    def __init__(self, response: RawResponse, body: Body) -> None:
        self._body = body
        reason = _PHRASES.get(response.status, "") if response.reason is None else response.reason
        lines = [f"HTTP/1.{response.minor_version} {response.status} {reason}"]
        lines += [f"{name}: {value}" for name, value in response.headers]
        self._pending = io.BytesIO("\r\n".join([*lines, "", ""]).encode("latin-1"))
        codings = (value.lower() for name, value in response.headers if name.lower() == "transfer-encoding")
        self._is_chunked = next(codings, "") == "chunked"
        self._has_ended = False
        #: While the rest of the body is read at once: how many more bytes the payload limit allows.
        self._allowed_size: int | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._pending.readinto(buffer)) and not self._has_ended:
            self._pending = io.BytesIO(self._read_framed_chunk())
        return size

    def _read_framed_chunk(self) -> bytes:
        try:
            chunk = self._body.read_chunk()
            self._check_size(len(chunk))
        except Error as error:
            if error._cause != "closed":
                raise _convert_error(error) from error
            self._has_ended = True
            return b""
        self._has_ended = not chunk
        return b"%x\r\n%s\r\n" % (len(chunk), chunk) if self._is_chunked else chunk

    def apply_payload_limit(self, declared_size: int | None) -> None:
        """Limit the rest of the body, which the caller reads at once. `declared_size` is its length, if known."""
        self._allowed_size = self._body.max_whole_bytes
        if self._allowed_size is not None and (declared_size or 0) > self._allowed_size:
            self._raise_too_large()

    def _check_size(self, chunk_size: int) -> None:
        if self._allowed_size is not None:
            self._allowed_size -= chunk_size
            if self._allowed_size < 0:
                self._raise_too_large()

    def _raise_too_large(self) -> NoReturn:
        self._body.close()
        limit = f"{self._body.max_whole_bytes:,} bytes (the setting max_payload_bytes, or PERDURE_MAX_PAYLOAD_BYTES)"
        error = Error("too-large", f"the response's body is over the limit of {limit}; read it in parts")
        raise _convert_error(error) from error

    def close(self) -> None:
        self._body.close()
        super().close()


class HostSocket:
    """A socket substitute that buffers one request at a time, sends it through the host, and returns the response."""

    def __init__(self, connection: Any) -> None:
        if connection._tunnel_host:
            raise OSError(NO_PROXY)
        if "@" in connection.host:
            # urllib leaves userinfo in the host name, whose lookup fails on native Python too.
            socket = sys.modules["socket"]
            raise socket.gaierror(socket.EAI_NONAME, "urllib takes no login in a URL: set the Authorization header")
        scheme = "https" if connection.default_port == 443 else "http"
        host = f"[{connection.host}]" if ":" in connection.host else connection.host
        port = "" if connection.port == connection.default_port else f":{connection.port}"
        self._origin = f"{scheme}://{host}{port}"
        self._sent = io.BytesIO()
        self._response_stream: io.BufferedIOBase = io.BytesIO()
        self.settimeout(connection.timeout)
        self._options = LibraryOptions(
            self._timeout, getattr(connection, "_authorities", None), getattr(connection, "_will_decompress", False)
        )

    def settimeout(self, timeout: object) -> None:
        self._timeout = None if timeout is None else _get_seconds(timeout)

    def sendall(self, data: bytes) -> None:
        self._sent.write(data)

    def makefile(self, mode: str) -> io.BufferedIOBase:
        response, self._response_stream = self._response_stream, io.BytesIO()
        return response

    def close(self) -> None:
        """Do nothing, since the host owns the connection."""

    def send_request(self) -> None:
        """Send the buffered request and store its response."""
        response, body = open_response(self._take_request(), requested_mode.get() or "adaptive")
        self._response_stream = io.BufferedReader(_ResponseReader(response, body))

    def _take_request(self) -> Request:
        sent, self._sent = self._sent, io.BytesIO()
        sent.seek(0)
        method, target, _ = sent.readline().decode("latin-1").split(" ")
        if not target.startswith("/"):
            raise Error("invalid", NO_PROXY if "://" in target else "the request's path must begin with /")
        headers: list[tuple[str, str]] = []
        while line := sent.readline().decode("latin-1").rstrip("\r\n"):
            if headers and line[0] in " \t":
                # The continuation of a folded value.
                line = f"{': '.join(headers.pop())} {line.lstrip()}"
            name, _, value = line.partition(":")
            headers.append((name, value.strip(" \t")))
        if any((name.lower(), value.lower()) == ("transfer-encoding", "chunked") for name, value in headers):
            chunks = []
            while size := int(sent.readline(), 16):
                chunks.append(sent.read(size))
                sent.readline()
            body = b"".join(chunks)
        else:
            body = sent.read()
        return Request(method, self._origin + target, headers, body, self._timeout, self._options)


def attach_socket(connection: Any) -> None:
    """Give `connection` a `HostSocket`. This replaces the connection's `connect` method."""
    connection.sock = HostSocket(connection)


def patch_socket(socket: Any) -> None:
    """Patch `socket`, so that no lookup reaches the C library.

    The C library caches its first network handle. Importing urllib3 creates one during the build, which is invalid in
    an instance, so using it would trap.
    """

    def reject_lookup(*args: object, **kwargs: object) -> NoReturn:
        raise socket.gaierror(socket.EAI_FAIL, _NO_SOCKETS)

    for name in ("getaddrinfo", "getnameinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        setattr(socket, name, reject_lookup)
        setattr(socket._socket, name, reject_lookup)


def patch_client(client: Any) -> None:
    """Patch `http.client`."""
    read_response, read_body = client.HTTPConnection.getresponse, client.HTTPResponse.read

    @functools.wraps(read_body)
    def read(response: Any, amt: int | None = None) -> Any:
        if (amt is None or amt < 0) and isinstance(reader := getattr(response.fp, "raw", None), _ResponseReader):
            reader.apply_payload_limit(response.length)
        return read_body(response, amt)

    def getresponse(connection: Any) -> Any:
        if connection._HTTPConnection__state == client._CS_REQ_SENT:
            try:
                connection.sock.send_request()
            except Error as error:
                connection.close()
                raise _convert_error(error) from error
        return read_response(connection)

    class HTTPSConnection(client.HTTPConnection):  # type: ignore[misc]
        default_port = client.HTTPS_PORT

        def __init__(self, *args: Any, context: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._authorities = context._get_authorities() if context else None

    client.HTTPConnection.connect = attach_socket
    client.HTTPConnection.getresponse = getresponse
    client.HTTPResponse.read = read
    client.HTTPSConnection = HTTPSConnection
    client._create_https_context = lambda http_version: None


def patch_urllib(request: Any) -> None:
    """Patch `urllib.request`, which expects a connection error to be raised before it reads the response."""
    open_connection = request.AbstractHTTPHandler.do_open
    build_redirect = request.HTTPRedirectHandler.redirect_request

    def do_open(*args: Any, **kwargs: Any) -> Any:
        try:
            return open_connection(*args, **kwargs)
        except OSError as error:
            cause = error.__cause__
            if isinstance(cause, Error) and (cause.kind in _UNSENT_ERROR_KINDS or cause._cause == "write-timeout"):
                raise request.URLError(error) from cause
            raise

    def redirect_request(handler: Any, sent: Any, *args: Any) -> Any:
        # Unlike the other libraries, urllib forwards credentials to any origin that it is redirected to.
        redirected = build_redirect(handler, sent, *args)
        if redirected is not None and (redirected.type, redirected.host) != (sent.type, sent.host):
            for name in ("Authorization", "Cookie"):
                redirected.remove_header(name)
        return redirected

    request.AbstractHTTPHandler.do_open = do_open
    request.HTTPRedirectHandler.redirect_request = redirect_request
