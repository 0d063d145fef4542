"""The address guard: a guest may reach public addresses, and those that `--allow-net` names."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from ..errors import InvalidRequest

Address = IPv4Address | IPv6Address
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Some supported versions of Python classify parts of this block as global.
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")


def is_public(address: Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and address not in _PROTOCOL_ASSIGNMENTS
    inner = IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address.is_global and address in _GLOBAL_UNICAST


def normalize_host(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        return host.rstrip(".").encode("idna").decode().lower()


def parse_host_port(target: str, flag: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//[{target}]" if target.count(":") > 1 and "[" not in target else f"//{target}")
        if parts.hostname and not set("/?#@*, ") & set(target):
            return normalize_host(parts.hostname), parts.port
    except ValueError:
        pass
    raise InvalidRequest(f"{flag} takes HOST or HOST:PORT, not {target!r}")


class Targets:
    """The hosts that a flag names, each on one port or on all."""

    def __init__(self, targets: Iterable[str], flag: str) -> None:
        self._named = {parse_host_port(target, flag) for target in targets}

    def has(self, host: str, port: int) -> bool:
        host = normalize_host(host)
        return (host, port) in self._named or (host, None) in self._named


class Guard:
    def __init__(self, allowed: Iterable[str]) -> None:
        self.allowed = Targets(allowed, "--allow-net")

    def is_allowed(self, host: str, port: int, address: str) -> bool:
        """Whether a guest may connect to `address`, to which `host` resolved."""
        return self.allowed.has(host, port) or self.allowed.has(address, port) or is_public(ip_address(address))


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def format_denial(host: str, port: int) -> str:
    target = format_host_port(host, port)
    return f"{target} is not a public address; to let agents reach it, start the host with --allow-net {target}"
