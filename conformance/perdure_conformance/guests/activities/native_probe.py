"""Only activities import this module. It could not be imported in a guest."""

import fcntl  # noqa: F401
import http.client
import os
from urllib.parse import urlsplit

from perdure import idempotency_key

PROCESS_ID = os.getpid()


class DriverError(TimeoutError):
    pass


def report_attempt(url: str, process_id: int = PROCESS_ID) -> str:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", urlsplit(url).path, str(process_id), {"Idempotency-Key": idempotency_key()})
    return connection.getresponse().read().decode()
