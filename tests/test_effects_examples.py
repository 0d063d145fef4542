"""The chat and crawler examples, each killed in the middle of its work."""

import json
import threading
from pathlib import Path

from perdure_conformance.server import Reply
from perdure_conformance.waiting import TIMEOUT_SECONDS, wait_until, wait_until_async

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_chat_agent_does_not_pay_again_after_a_kill(perdure, server):
    killed = threading.Event()

    def answer_as_model(request):
        messages = json.loads(request.body)["messages"]
        if request.number == 1:
            return Reply(status=429)
        if len(messages) == 1:
            calls = [("add_note", '{"text": "review"}'), ("date_in", "{broken")]
            tool_calls = [{"id": name, "function": {"name": name, "arguments": given}} for name, given in calls]
            message = {"role": "assistant", "content": None, "tool_calls": tool_calls}
        else:
            killed.wait(TIMEOUT_SECONDS)
            message = {"role": "assistant", "content": " / ".join(each["content"][:5] for each in messages[2:])}
        return Reply(json.dumps({"choices": [{"message": message}]}).encode())

    server.routes["/v1/chat/completions"] = answer_as_model
    perdure("secret", "set", "openai", "--for", "127.0.0.1", stdin="sk-test\n")
    perdure("config", "set", "llm_url", f"{server.url}/v1")
    command = "run", EXAMPLES / "tool_calls.py", 'Chat("ada").ask("Note the review")', 'Chat("ada").list_notes()'
    process = perdure.start(*command)
    wait_until(lambda: len(server.requests) == 3 or process.poll() is not None)
    process.kill()
    process.wait()
    killed.set()

    assert perdure.json(*command) == ["noted / error", ["review"]]
    busy, paid, cut_off, repeated = server.requests
    assert busy.key == paid.key != cut_off.key == repeated.key
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer sk-test"}


async def test_the_crawler_fetches_in_parallel_and_keeps_its_index(world, server):
    def build_page(html):
        return Reply(html.encode(), headers={"Content-Type": "text/html; charset=utf-8"})

    together, crashed = threading.Barrier(3, timeout=TIMEOUT_SECONDS), threading.Event()

    def build_section(request):
        together.wait()
        return build_page(f"<p>Café {'tea ' * int(request.path[1:])}</p><a href='/moved'>on</a>")

    links = ("/1", "2#top", "/3", "/3", "/missing", "mailto:a@example.com", "http://[", f"{server.url}/")
    server.routes |= dict.fromkeys(("/1", "/2", "/3"), build_section) | {
        "/": lambda request: build_page("".join(f"<a href='{link}'>x</a>" for link in links) + "<script>tea</script>"),
        "/missing": lambda request: Reply(status=404),
        "/moved": lambda request: Reply(status=301, headers={"Location": "/last"}),
        "/last": lambda request: crashed.wait(TIMEOUT_SECONDS) and build_page("the end"),
    }
    await world.deploy(EXAMPLES / "crawler.py", as_overlay=True)
    await world.agent("Crawler", server.url).crawl.with_key("k").send()
    await wait_until_async(lambda: server.seen("/last"))
    await world.crash()
    crashed.set()

    crawler = world.agent("Crawler", server.url)
    assert await crawler.crawl.with_key("k")() == 7
    assert await crawler.search("TEA") == [f"{server.url}/{number}" for number in (3, 2, 1)]
    assert (len(await crawler.search("café")), await crawler.search("end")) == (3, [f"{server.url}/last"])
    assert len(server.requests) == 8
