"""The messages between a host and a worker: each is its length, then a tuple in `marshal` form.

Both sides run the same interpreter with the same privileges. A tuple starts with one of the kinds below.
"""

import marshal
import struct
from typing import Any

HEADER = struct.Struct("<Q")

#: To the worker: the fields of an AttemptRequest, or the value of the configuration key that it has asked for.
RUN, CONFIG_VALUE = "run", "config-value"
#: To the host: the names of the activities that retry a timeout, once the modules are imported.
READY = "ready"
#: To the host: a result or its size, the fields of an AttemptFailure, or the name of a configuration key.
RESULT, FAILURE, GET_CONFIG = "result", "failure", "get-config"

type Message = tuple[Any, ...]


def encode_frame(*message: Any) -> bytes:
    data = marshal.dumps(message)
    return HEADER.pack(len(data)) + data
