"""Opens connections, directly or through the host's proxy, to addresses that the guard allows."""

import asyncio
import functools
import os
import socket
import ssl
import urllib.request
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Any

from .connection import AddressInfo, Connection, connect_addresses
from .guard import Guard, format_denial, format_host_port
from .messages import HttpError
from .target import Target, parse_target

_DNS_CACHE_SECONDS = 10


class Dialer:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._proxies = urllib.request.getproxies_environment()
        self._lookups: dict[tuple[str, int], asyncio.Future[Sequence[AddressInfo]]] = {}

    @functools.cached_property
    def _default_context(self) -> asyncio.Future[ssl.SSLContext]:
        """The trust store as it is when this host first needs it."""
        return asyncio.get_running_loop().run_in_executor(None, ssl.create_default_context)

    async def open_connection(
        self, target: Target, authorities: str | None, timeout: float | None, *, can_forward: bool
    ) -> Connection:
        """Raises HttpError if there is none within `timeout` seconds.

        With `can_forward`, unencrypted requests go to a proxy in absolute form, and not through a tunnel.
        """
        context = None
        if target.is_secure:
            context = (
                await asyncio.shield(self._default_context) if authorities is None else _create_context(authorities)
            )
        proxy = self._find_proxy(target)
        try:
            async with asyncio.timeout(timeout) as deadline:
                if proxy is None:
                    return await connect_addresses(await self._resolve_permitted(target), context, target.host)
                return await self._connect_through(proxy, target, context, can_forward)
        except ssl.SSLError as error:
            raise HttpError("tls", str(error)) from None
        except socket.gaierror:
            raise HttpError("connect", "the name is unknown", "unknown-name") from None
        except OSError as error:
            if deadline.expired():
                raise HttpError("connect", f"no connection within {timeout:g} s", "timeout") from None
            text = os.strerror(error.errno) if error.errno else "no connection"
            raise HttpError("connect", f"{text}, through the host's proxy" if proxy else text) from None

    def _find_proxy(self, target: Target) -> Target | None:
        scheme = "https" if target.is_secure else "http"
        if not (url := self._proxies.get(scheme)):
            return None
        is_excluded = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if any(is_excluded(name, self._proxies) for name in (target.host, format_host_port(target.host, target.port))):
            return None
        try:
            return parse_target(url if "://" in url else f"http://{url}", "http")
        except HttpError:
            raise HttpError("denied", f"the host's {scheme.upper()}_PROXY is not an http:// or https:// URL") from None

    async def _resolve_host(self, host: str, port: int) -> Sequence[AddressInfo]:
        try:
            family = socket.AF_INET if ip_address(host).version == 4 else socket.AF_INET6
            return [(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (host, port))]
        except ValueError:
            pass
        if (lookup := self._lookups.get(key := (host, port))) is None:
            loop = asyncio.get_running_loop()
            lookup = self._lookups[key] = asyncio.ensure_future(loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))

            def schedule_expiry(done: asyncio.Future[Any]) -> None:
                has_failed = done.cancelled() or done.exception()
                loop.call_later(0 if has_failed else _DNS_CACHE_SECONDS, self._lookups.pop, key)

            lookup.add_done_callback(schedule_expiry)
        # Unlike a plain await, this leaves the shared lookup running if the caller is cancelled.
        await asyncio.wait([lookup])
        return lookup.result()

    async def _resolve_permitted(self, target: Target) -> list[AddressInfo]:
        """Returns the allowed addresses.

        The connection uses exactly these, so DNS rebinding cannot bypass the check.
        """
        addresses = await self._resolve_host(target.host, target.port)
        permitted = [info for info in addresses if self._guard.is_allowed(target.host, target.port, info[4][0])]
        if not permitted:
            raise HttpError("denied", format_denial(target.host, target.port))
        return permitted

    async def _choose_proxied_host(self, target: Target) -> str:
        """A checked address, since the proxy could resolve a name to a private one; or a name that is allowed."""
        if self._guard.allowed.has(target.host, target.port):
            return target.host
        try:
            addresses = await self._resolve_permitted(target)
        except socket.gaierror:
            message = f"the name is unknown; to let the proxy resolve it, start the host with --allow-net {target.host}"
            raise HttpError("connect", message, "unknown-name") from None
        return str(min(addresses, key=lambda info: info[0] != socket.AF_INET)[4][0])

    async def _connect_through(
        self, proxy: Target, target: Target, context: ssl.SSLContext | None, can_forward: bool
    ) -> Connection:
        destination = target._replace(host=await self._choose_proxied_host(target))
        proxy_context = await asyncio.shield(self._default_context) if proxy.is_secure else None
        connection = await connect_addresses(
            await self._resolve_host(proxy.host, proxy.port), proxy_context, proxy.host
        )
        login = f"Proxy-Authorization: {proxy.authorization}\r\n" if proxy.authorization else ""
        if can_forward and not context:
            connection.proxy_prefix = f"http://{destination.authority}".encode()
            connection.proxy_header = login.encode()
            return connection
        authority = format_host_port(destination.host, destination.port)
        try:
            connection.transport.write(f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{login}\r\n".encode())
            try:
                status = (await connection.read_head(None)).status
            except HttpError as error:
                raise HttpError("connect", f"the host's proxy opened no tunnel: {error}") from None
            if status // 100 != 2:
                raise HttpError("connect", f"the host's proxy answered CONNECT with status {status}")
            if context:
                loop = asyncio.get_running_loop()
                transport = await loop.start_tls(connection.transport, connection, context, server_hostname=target.host)
                if transport is None:
                    raise ConnectionResetError
                connection.transport = transport
        except BaseException:
            connection.abort()
            raise
        return connection


@functools.lru_cache(maxsize=32)
def _create_context(authorities: str) -> ssl.SSLContext:
    """A context that trusts only `authorities`."""
    try:
        # With empty `cadata` the default trust store would be loaded.
        if authorities:
            return ssl.create_default_context(cadata=authorities)
    except ssl.SSLError, TypeError, ValueError:
        pass
    raise HttpError(
        "tls", "the request's CA file is missing or has no PEM certificate; give it to the agent with --files"
    )
