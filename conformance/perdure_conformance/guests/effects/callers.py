"""An agent whose requests carry credentials, follow retry policies, or are large."""

import asyncio
import gc
import hashlib
import sys
from dataclasses import dataclass

from perdure import Effect, agent, durable, http, retry, secret

from .clients import send

POLICIES = {
    "default": lambda: retry.policy(retry.never(), when=retry.status_in(999)),
    "never": lambda: retry.policy(retry.never()),
    "unnamed": lambda: retry.policy(retry.immediate().max_retries(2), when=retry.method_in("get", "post")),
    "status": lambda: retry.policy(retry.periodic("1ms").max_retries(2), when=retry.status_in(503)),
    "writes": lambda: retry.policy(retry.immediate().max_retries(2), when=retry.error_in("lost")),
    "reconnect": lambda: retry.policy(retry.periodic("1h").max_retries(1)),
    "slow": lambda: retry.policy(retry.periodic("1h").max_retries(2), when=retry.status_in(503)),
}


@dataclass
class Seen:
    status: int = 0
    text: str = ""
    headers: dict[str, str] | None = None
    error: str = ""
    message: str = ""


def see(method: str, url: str, **options) -> Seen:
    try:
        response = http.request(method, url, **options)
    except http.Error as error:
        return Seen(error=f"{type(error).__name__} {error.kind}", message=str(error))
    return Seen(response.status, response.text, dict(response.headers))


def token(word: str) -> str:
    """A credential that is in neither the code nor an argument, both of which are stored."""
    return hashlib.sha256(word.encode()).hexdigest()


async def drop_failed_task(url: str) -> None:
    """The event loop prints the traceback of an exception that nobody retrieves."""

    async def fetch_page() -> None:
        import httpx

        httpx.get(url).raise_for_status()

    await asyncio.wait([asyncio.create_task(fetch_page())])


@durable(Effect.READ_LOCAL)
def filler(number: int, size: int) -> str:
    return f"{number:08}" * (size // 8)


@agent(snapshot="every(5)")
class Caller:
    last: Seen | None = None

    def __init__(self, name: str) -> None: ...

    def call(self, method: str, url: str, policy: str = "default", headers: dict[str, str] | None = None) -> Seen:
        with POLICIES[policy]():
            self.last = see(method, url, headers=headers)
        return self.last

    def nested(self, url: str, outer_priority: int) -> int:
        outer = retry.policy(retry.immediate().max_retries(4), when=retry.status_in(503), priority=outer_priority)
        with outer, retry.policy(retry.immediate().max_retries(1), when=retry.status_between(500, 599)):
            return http.get(url).status

    async def one_task_retries(self, url: str) -> list[int]:
        async def with_policy() -> http.Response:
            with POLICIES["status"]():
                return await http.fetch(url + "?policy")

        return [response.status for response in await asyncio.gather(with_policy(), http.fetch(url + "?none"))]

    def raise_after(self, url: str) -> None:
        with POLICIES["status"]():
            http.post(url)
            raise LookupError

    def with_secret(self, url: str, name: str, header: str = "Authorization") -> Seen:
        self.last = see("POST", url, headers={header: f"Bearer {secret(name)}"})
        return self.last

    def with_login(self, url: str, name: str) -> str:
        import requests

        return str(requests.get(url, auth=("user", secret(name))).text)

    async def with_token(self, library: str, url: str, word: str) -> int:
        """How often the answer has the token."""
        reply = await send(library, "GET", f"{url}?api_key={token(word * 2)}", None, 30, f"Bearer {token(word)}")
        return reply.body.decode().count(token(word)) + reply.body.decode().count(token(word * 2))

    def fail_with_token(self, library: str, url: str, word: str) -> None:
        """Lets the library's error escape, for a URL with a credential in its userinfo and one in its query."""
        import urllib.request

        import httpx
        import requests

        url = f"{url}?page=2&api_key={token(word)}"
        url_with_login = url.replace("://", f"://user:{token(word * 2)}@")
        if library == "urllib":
            try:
                urllib.request.urlopen(url_with_login)
            finally:
                urllib.request.urlopen(f"{url}&note=a space")
        if library == "task":
            asyncio.run(drop_failed_task(url_with_login))
            gc.collect()
        get = {"requests": requests.get, "httpx": httpx.get}.get(library, http.get)
        get(url_with_login).raise_for_status()

    def large(self, url: str, size: int) -> str:
        try:
            return hashlib.sha256(http.post(url, body=bytes(range(256)) * (size // 256)).body).hexdigest()
        except http.Error as error:
            return f"{error.kind}: {error}"

    def many_results(self, url: str, count: int, size: int) -> int:
        """How many blocks the guest's allocator holds afterwards."""
        for number in range(count):
            assert len(filler(number, size)) == len(http.get(url).body) == size
        return blocks()


@durable(Effect.READ_LOCAL)
def blocks() -> int:
    return sys.getallocatedblocks()
