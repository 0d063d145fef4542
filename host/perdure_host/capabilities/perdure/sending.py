"""Sends one attempt of an outgoing request: within its destination's limit, and with the context of its trace."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from ...hostcalls.in_flight import InFlightCall
from ...hostcalls.limiter import find_limit_name
from ...hostcalls.services import Services
from ...net.messages import Request

if TYPE_CHECKING:
    from ...net.target import Target

type BeforeWrite = Callable[[], Awaitable[None]] | None


async def send_attempt[T](
    services: Services,
    in_flight_call: InFlightCall,
    policies: Mapping[str, str],
    request: Request,
    target: Target,
    send: Callable[[Request, BeforeWrite], Awaitable[T]],
    before_write: BeforeWrite = None,
) -> T:
    """Returns the result of `send`, which starts the request's timeout and so is called only once it has a permit.

    `send` awaits its second argument before it writes. A streamed response keeps the permit until it ends.
    """
    if (spans := in_flight_call.spans) and not any(name.lower() == "traceparent" for name, _ in request.headers):
        request = request._replace(headers=[*request.headers, *spans.get_headers(in_flight_call.start).items()])
    if not (policies and (name := find_limit_name(policies, target.host, target.port))):
        return await send(request, before_write)
    from ...net.response_stream import ResponseStream

    permit = await services.limiter.acquire_permit(name, in_flight_call)

    async def mark_sent() -> None:
        if before_write:
            await before_write()
        permit.mark_sent()

    try:
        answer = await send(request, mark_sent)
    except BaseException:
        permit.release()
        raise
    permit.mark_answered()
    if isinstance(answer, ResponseStream):
        # Otherwise code that holds an unread stream, and makes another request, would wait for itself.
        max_body_bytes = services.settings.max_payload_bytes
        answer.call_when_ended(permit.release, lambda: max_body_bytes if permit.is_awaited else 0)
    else:
        permit.release()
    return answer
