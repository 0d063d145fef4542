"""Methods that receive HTTP requests from other services."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from perdure import codec
from perdure.http import Headers


def webhook[Function: Callable[..., Any]](method: Function, /) -> Function:
    """Let `POST /webhook/...` invoke a method, with no token. Its one parameter is a `WebhookRequest`.

    The method must verify the sender, and raise an exception to reject the request.
    """
    vars(method)["__perdure_webhook__"] = True
    return method


class WebhookRequest:
    """An HTTP request as it was received. `body` has its exact bytes, and `headers` are case-insensitive."""

    def __init__(
        self,
        body: bytes = b"",
        headers: Mapping[str, str] | Iterable[tuple[str, str]] = (),
        query: Mapping[str, str] | None = None,
    ) -> None:
        self.body = body
        self.headers = Headers(headers.items() if isinstance(headers, Mapping) else headers)
        #: The decoded parameters of the URL. A repeated one has its last value.
        self.query = dict(query or {})

    def json(self) -> Any:
        """Return the body parsed as JSON."""
        return json.loads(self.body)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WebhookRequest) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"<WebhookRequest of {len(self.body)} bytes>"


class WebhookFields(TypedDict, total=False):
    body: bytes
    headers: list[tuple[str, str]]
    query: dict[str, str]


def _save_request(request: WebhookRequest) -> WebhookFields:
    headers = [(name, value) for name in request.headers for value in request.headers.get_all(name)]
    return {"body": request.body, "headers": headers, "query": request.query}


codec.register_handle(
    WebhookRequest, save=_save_request, load=lambda fields, *_: WebhookRequest(**fields), saved_as=WebhookFields
)
