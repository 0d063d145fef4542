"""`perdure:agent/transfer`: bulk data, as strings with one code point or two hexadecimal digits for each byte."""

import binascii

from ...errors import Trap
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session

transfer = Interface("perdure:agent/transfer@1")


@transfer.declare_deterministic("send")
def send(session: Session, chunk: str) -> None:
    try:
        session.transfer.add(chunk.encode("latin-1"))
    except UnicodeEncodeError:
        raise Trap("the guest sent a code point above U+00FF as a byte") from None


@transfer.declare_deterministic("receive")
def receive(session: Session) -> str:
    return session.transfer.read_outgoing_chunk().decode("latin-1")


@transfer.declare_deterministic("send-hex")
def send_hex(session: Session, chunk: str) -> None:
    try:
        session.transfer.add(binascii.a2b_hex(chunk))
    except ValueError:
        raise Trap("the guest sent something other than pairs of hexadecimal digits") from None


@transfer.declare_deterministic("receive-hex")
def receive_hex(session: Session) -> str:
    return session.transfer.read_outgoing_chunk().hex()
