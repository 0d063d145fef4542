"""An agent whose code differs by the revision's variable VERSION, as if each revision were another source file."""

import os
import time

import httpx

from perdure import Effect, Private, Promise, agent, durable, http, is_patched, query, remote, send


@durable(Effect.WRITE_LOCAL)
def record_refund(amount: int, currency: str, card: Private[str]) -> None: ...


@agent(snapshot="every(3)")
class Refunds:
    approval: Promise[bool] | None = None
    amounts: list[int] = []

    def __init__(self, name: str) -> None: ...

    def create_approval(self) -> str:
        self.approval = Promise[bool]()
        return self.approval.id

    def _post_amount(self, url: str, dollars: int) -> None:
        version = os.environ.get("VERSION", "dollars")
        is_in_cents = is_patched("refund-in-cents") if version == "patched" else version == "cents"
        self.amounts.append(100 * dollars if is_in_cents else dollars)
        http.post(url, json=self.amounts[-1])

    def refund(self, url: str, dollars: int, needs_approval: bool) -> list[int]:
        self._post_amount(url, dollars)
        if needs_approval and self.approval and self.approval.result():
            self._post_amount(url, dollars + 1)
        return self.amounts

    @query
    def get_amounts(self) -> list[int]:
        return self.amounts

    def _build_body(self, version: str) -> dict[str, int]:
        return {"amount": 500 if version == "body" else 5}

    def make_requests(self, url: str) -> int:
        version = os.environ.get("VERSION", "")
        headers = {"Authorization": "Bearer new-credential" if version == "header" else "Bearer old-credential"}
        if version != "no header":
            headers["X-Note"] = "note"
        if version == "clock":
            time.time()  # clock
        suffix = {"path": "/b?key=old-credential", "query": "/a?key=new-credential"}.get(
            version, "/a?key=old-credential"
        )
        httpx.post(url + suffix, headers=headers, json=self._build_body(version))  # request
        record_refund(500 if version == "argument" else 5, "EUR", "new-credential" if version == "private" else "old")
        send(remote(Refunds)("other").accept_amount, 500 if version == "message" else 5)  # message
        return 500 if version == "result" else 5  # result

    def accept_amount(self, amount: int) -> None: ...
