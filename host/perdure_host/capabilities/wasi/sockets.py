"""`wasi:sockets`, denied. No socket can be created, so the functions that take one are unreachable."""

from ...hostcalls.registry import Interface
from ...hostcalls.session import Session

_DENIED = ("err", "access-denied")


def _format_method_names(resource: str, names: str) -> list[str]:
    return [f"[method]{resource}.{name}" for name in names.split()]


@Interface("wasi:sockets/instance-network@0.2").declare_deterministic("instance-network")
def instance_network(session: Session) -> object:
    return object()


Interface("wasi:sockets/tcp-create-socket@0.2").declare_denied("create-tcp-socket", answer=_DENIED)
Interface("wasi:sockets/udp-create-socket@0.2").declare_denied("create-udp-socket", answer=_DENIED)
Interface("wasi:sockets/network@0.2").declare_denied("network-error-code")

_lookup = Interface("wasi:sockets/ip-name-lookup@0.2")
_lookup.declare_denied("resolve-addresses", answer=_DENIED)
_lookup.declare_denied(*_format_method_names("resolve-address-stream", "resolve-next-address subscribe"))

_COMMON = """start-bind finish-bind local-address remote-address address-family subscribe
    receive-buffer-size set-receive-buffer-size send-buffer-size set-send-buffer-size """
Interface("wasi:sockets/tcp@0.2").declare_denied(
    *_format_method_names(
        "tcp-socket",
        _COMMON
        + """start-connect finish-connect start-listen finish-listen accept is-listening shutdown
        set-listen-backlog-size hop-limit set-hop-limit keep-alive-enabled set-keep-alive-enabled
        keep-alive-idle-time set-keep-alive-idle-time keep-alive-interval set-keep-alive-interval
        keep-alive-count set-keep-alive-count""",
    )
)
Interface("wasi:sockets/udp@0.2").declare_denied(
    *_format_method_names("udp-socket", _COMMON + "stream unicast-hop-limit set-unicast-hop-limit"),
    *_format_method_names("incoming-datagram-stream", "receive subscribe"),
    *_format_method_names("outgoing-datagram-stream", "check-send send subscribe"),
)
