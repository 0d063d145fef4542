"""Replaces `truststore`, which calls the operating system. A default context already uses the host's trust store."""

from ssl import SSLContext

__all__ = ["SSLContext", "extract_from_ssl", "inject_into_ssl"]


def inject_into_ssl() -> None:
    """Do nothing, since `ssl.SSLContext` is this module's `SSLContext`."""


extract_from_ssl = inject_into_ssl
