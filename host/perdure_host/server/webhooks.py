"""The route of `@webhook` methods. It needs no token, so its responses reveal nothing about agents or their code."""

import base64
from urllib.parse import parse_qsl

from ..agents.references import Arguments
from ..api.host import Host
from ..errors import InvalidRequest, InvocationError, NotFound, Overloaded, PerdureError
from .paths import parse_path
from .request import Request
from .responses import Busy, Response, build_error_response


async def handle_webhook(host: Host, request: Request, body: bytes) -> Response:
    fields = {
        "body": base64.b64encode(body).decode(),
        "headers": [[name.decode("latin-1"), value.decode("latin-1")] for name, value in request.scope["headers"]],
        "query": dict(parse_qsl(request.query.decode(errors="replace"), keep_blank_values=True)),
    }
    try:
        target, method = parse_path(host.runtime.catalog, request.subpath, b"")
        result = await host.admin.receive_webhook(target, method, Arguments([fields]))
    except InvalidRequest:
        raise NotFound("there is no such webhook") from None
    except Overloaded:
        raise Overloaded("the webhook takes no requests at present; try again later") from None
    except PerdureError as error:
        if isinstance(error, InvocationError) and error.code == "exception":
            return build_error_response(InvocationError("exception", "", "the webhook rejected the request", ""))
        raise Busy("the webhook cannot run at present; try again later") from None
    return Response(202, b"null") if result is None else Response(200, result.encode())
