"""Replaces `ssl`, which WASI lacks. The host does the TLS, so a context only holds the authorities to trust.

The host verifies every certificate and host name, and requires TLS 1.2, whatever a context says. A setting that is
stricter than that raises an error instead of being ignored.
"""

import base64
import enum
import os
from typing import Any, NoReturn

from perdure._patches.adapters.stdlib import NO_CERTIFICATE, read_authorities

# urllib3 warns unless the version is that of a recent OpenSSL.
OPENSSL_VERSION = "OpenSSL 3.0.0 (provided by the Perdure host)"
OPENSSL_VERSION_INFO = (3, 0, 0, 0, 0)
OPENSSL_VERSION_NUMBER = 0x30000000
HAS_ALPN = HAS_NEVER_CHECK_COMMON_NAME = HAS_SNI = HAS_TLSv1_2 = HAS_TLSv1_3 = True

PROTOCOL_TLS = PROTOCOL_SSLv23 = 2
PROTOCOL_TLSv1_2 = 5
PROTOCOL_TLS_CLIENT = 16
PROTOCOL_TLS_SERVER = 17
OP_ALL = 0x80000050
OP_NO_SSLv2 = 0
OP_NO_TICKET = 0x4000
OP_NO_COMPRESSION = 0x20000
OP_NO_SSLv3 = 0x2000000
OP_NO_TLSv1 = 0x4000000
OP_NO_TLSv1_1 = 0x10000000
VERIFY_DEFAULT = 0
VERIFY_X509_STRICT = 0x20
VERIFY_X509_TRUSTED_FIRST = 0x8000
VERIFY_X509_PARTIAL_CHAIN = 0x80000


class VerifyMode(enum.IntEnum):
    CERT_NONE = 0
    CERT_OPTIONAL = 1
    CERT_REQUIRED = 2


CERT_NONE, CERT_OPTIONAL, CERT_REQUIRED = VerifyMode


class TLSVersion(enum.IntEnum):
    MINIMUM_SUPPORTED = -2
    MAXIMUM_SUPPORTED = -1
    SSLv3 = 0x300
    TLSv1 = 0x301
    TLSv1_1 = 0x302
    TLSv1_2 = 0x303
    TLSv1_3 = 0x304


class Purpose(enum.Enum):
    SERVER_AUTH = "1.3.6.1.5.5.7.3.1"
    CLIENT_AUTH = "1.3.6.1.5.5.7.3.2"


class SSLError(OSError): ...


class SSLCertVerificationError(SSLError, ValueError): ...


class SSLEOFError(SSLError): ...


class SSLSyscallError(SSLError): ...


class SSLWantReadError(SSLError): ...


class SSLWantWriteError(SSLError): ...


class SSLZeroReturnError(SSLError): ...


CertificateError = SSLCertVerificationError


def _reject_connection(*args: object, **kwargs: object) -> NoReturn:
    raise SSLError("an agent cannot open a TLS connection itself: use HTTP, perdure.websocket or an @activity")


class SSLSocket:
    __init__ = _reject_connection


class SSLObject:
    __init__ = _reject_connection


class MemoryBIO:
    __init__ = _reject_connection


class SSLContext:
    check_hostname = hostname_checks_common_name = True
    keylog_filename = post_handshake_auth = None
    maximum_version = TLSVersion.MAXIMUM_SUPPORTED
    minimum_version = TLSVersion.TLSv1_2
    options = OP_ALL
    verify_flags = VERIFY_X509_TRUSTED_FIRST
    verify_mode = CERT_REQUIRED
    wrap_bio = wrap_socket = _reject_connection

    def __init__(self, protocol: int = PROTOCOL_TLS) -> None:
        self.protocol = protocol
        self._authorities: str | None = None

    def load_verify_locations(
        self,
        cafile: str | os.PathLike[str] | None = None,
        capath: str | os.PathLike[str] | None = None,
        cadata: str | bytes | None = None,
    ) -> None:
        """Trust these authorities, and those of earlier calls, instead of the host's."""
        if cafile is not None:
            os.stat(cafile)  # The original raises FileNotFoundError too.
        if cadata and not isinstance(cadata, str):
            cadata = f"-----BEGIN CERTIFICATE-----\n{base64.encodebytes(cadata).decode()}-----END CERTIFICATE-----"
        texts = [text for text in (self._authorities, read_authorities(cafile, capath), cadata) if text is not None]
        self._authorities = "\n".join(map(str, texts)) if texts else None

    def load_cert_chain(self, *args: object, **kwargs: object) -> NoReturn:
        raise SSLError(NO_CERTIFICATE)

    def load_default_certs(self, purpose: Purpose = Purpose.SERVER_AUTH) -> None:
        """Do nothing, since a context without authorities uses the host's trust store."""

    set_default_verify_paths = load_default_certs

    def set_alpn_protocols(self, protocols: object) -> None:
        """Do nothing, since the host chooses the protocol."""

    def set_ciphers(self, ciphers: str) -> NoReturn:
        raise SSLError(f"an agent cannot choose the ciphers {ciphers!r}: the host makes the connection")

    def _get_authorities(self) -> str | None:
        """Return the PEM of the only authorities to trust, or None for the host's. The adapters call this."""
        if self.minimum_version in (TLSVersion.TLSv1_3, TLSVersion.MAXIMUM_SUPPORTED):
            raise SSLError("an agent cannot require a minimum_version above TLS 1.2: the host makes the connection")
        return self._authorities


def create_default_context(purpose: Purpose = Purpose.SERVER_AUTH, **locations: Any) -> SSLContext:
    context = SSLContext(PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(**locations)
    return context


_create_default_https_context = _create_unverified_context = create_default_context
