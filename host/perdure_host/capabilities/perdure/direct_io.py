"""`perdure:agent/direct-io`: the reads and writes of WASI's streams, with one call each and no `list<u8>`."""

from ...errors import Trap
from ...files import Descriptor, FsError
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ..wasi.filesystem import report_refusal
from ..wasi.streams import CHUNK_BYTES

direct_io = Interface("perdure:agent/direct-io@1")

_DECLINED = -1
_APPEND_OFFSET = 2**64 - 1
_FILE_ID_LIMIT = 1_000_000


@direct_io.declare_deterministic("attach-file")
def attach_file(session: Session, file: Descriptor, file_id: int) -> None:
    if not 0 <= file_id < _FILE_ID_LIMIT:
        raise Trap(f"the guest passed the file-id {file_id}, which is not below {_FILE_ID_LIMIT:,}")
    session.attached_files[file_id] = file


@direct_io.declare_deterministic("read-file", takes_buffer=True)
def read_file(session: Session, file_id: int, offset: int, buffer: memoryview) -> int:
    if (file := session.attached_files.get(file_id)) is None:
        return _DECLINED
    try:
        return file.read_into(offset, buffer[:CHUNK_BYTES])
    except FsError:
        return _DECLINED


@direct_io.declare_deterministic("write-file", takes_buffer=True)
def write_file(session: Session, file_id: int, offset: int, buffer: memoryview) -> int:
    if (file := session.attached_files.get(file_id)) is None:
        return _DECLINED
    data = buffer[:CHUNK_BYTES]
    try:
        file.write(file.node.size if offset == _APPEND_OFFSET else offset, data)
    except FsError as refusal:
        report_refusal(session, refusal)
        return _DECLINED
    return len(data)


@direct_io.declare_deterministic("write-output", takes_buffer=True)
def write_output(session: Session, is_stderr: bool, buffer: memoryview) -> int:
    data = bytes(buffer[:CHUNK_BYTES])
    session.write_output("stderr" if is_stderr else "stdout", data)
    return len(data)
