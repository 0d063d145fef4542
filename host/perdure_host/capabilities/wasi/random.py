"""`wasi:random`. During a late import the bytes derive from the agent's salt and the module's name."""

import hashlib
import os

from ...errors import LimitExceeded
from ...hostcalls.mode import Mode
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session

secure = Interface("wasi:random/random@0.2")
insecure = Interface("wasi:random/insecure@0.2")
seed = Interface("wasi:random/insecure-seed@0.2")
# Each byte needs about 100 bytes of memory while it is passed to the guest.
MAX_BYTES = 16 << 20


@secure.declare_read("get-random-bytes")
@insecure.declare_read("get-insecure-random-bytes")
def random_bytes(session: Session, size: int) -> bytes:
    if size > MAX_BYTES:
        raise LimitExceeded(f"the guest asked for {size:,} random bytes at once; the most is {MAX_BYTES:,}")
    if session.mode is Mode.IMPORT:
        session.import_seeds[-1] = hashlib.sha256(session.import_seeds[-1]).digest()
        return hashlib.shake_256(session.import_seeds[-1]).digest(size)
    return os.urandom(size)


@secure.declare_read("get-random-u64")
@insecure.declare_read("get-insecure-random-u64")
def random_number(session: Session) -> int:
    return int.from_bytes(random_bytes(session, 8))


@seed.declare_deterministic("insecure-seed")
def hash_seed(session: Session) -> tuple[int, int]:
    """Returns a seed that is fixed for each agent.

    A guest requests it at its first hash map, so a restored instance requests it again.
    """
    digest = session.compute_digest([b"insecure-seed"])
    return int.from_bytes(digest[:8]), int.from_bytes(digest[8:])
