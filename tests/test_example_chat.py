"""The chat example in Chromium, against a loopback model server."""

import contextlib
import functools
import json
import signal
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from selenium.webdriver import Keys

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.stream_server import StreamServer
from perdure_conformance.waiting import wait_until
from perdure_host.client.loop_thread import LoopThread
from support import EXAMPLES
from support.browser import start_chromium

API_KEY = "sk-a-dummy-key-for-this-test"


class ModelServer:
    """Answers streamed chat completions, one chunk at a time."""

    def __init__(self):
        self._server = StreamServer()
        self._thread = LoopThread("model-server", self._server.__aexit__)
        self.url = self._thread.run(self._server.__aenter__()).url
        self.close = self._thread.stop

    def accept_request(self):
        self.exchange = self._thread.run(self._server.accept_request())
        self._is_first_chunk = True
        return json.loads(self.exchange.body)

    def send_delta(self, finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta | ({"role": "assistant"} if self._is_first_chunk else {})}
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        text = f"data: {json.dumps(chunk | {'choices': [choice | {'finish_reason': finish_reason}]})}\n\n"
        self._is_first_chunk = False
        text += "data: [DONE]\n\n" if finish_reason else ""
        self._thread.run(self.exchange.send(text.encode(), is_last=bool(finish_reason)))


@contextlib.contextmanager
def serve_page():
    handler = functools.partial(SimpleHTTPRequestHandler, directory=EXAMPLES / "chat/page")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_chat_survives_a_kill_asks_for_approval_and_stops(perdure, tmp_path):
    with start_chromium() as page, serve_page() as origin, contextlib.closing(ModelServer()) as model:
        perdure("secret", "set", "openai", "--for", "127.0.0.1", stdin=API_KEY)
        perdure("config", "set", "base_url", model.url)
        # With --watch it shares an interpreter with the other app that imports openai.
        serving = ServerProcess(perdure, EXAMPLES / "chat/support.py", "--watch", "--allow-origin", origin)
        page.driver.get(f"{origin}/?port={serving.port}")
        page.find("input").send_keys("Refund <b>A-1</b>", Keys.ENTER)

        request = model.accept_request()
        assert [tool["function"]["name"] for tool in request["tools"]] == ["LookUpOrder", "RefundOrder"]
        assert model.exchange.headers["Authorization"] == f"Bearer {API_KEY}"
        first_key = model.exchange.key
        model.send_delta(content="A first ")
        model.send_delta(content="attempt")
        page.wait("#turn .assistant", "A first attempt")

        serving.stop(signal.SIGKILL)
        page.wait("#status", "Reconnecting")
        serving = ServerProcess(perdure, "--port", serving.port, "--allow-origin", origin)
        assert (model.accept_request(), model.exchange.key) == (request, first_key)
        model.send_delta(content="One moment.")
        assert page.wait("#turn .assistant", "One moment.") == ["One moment."]

        function = {"name": "RefundOrder", "arguments": '{"order_id": "A-1", "amount_cents": 500}'}
        model.send_delta("tool_calls", tool_calls=[{"index": 0, "id": "t", "type": "function", "function": function}])
        page.wait("#turn .approval", "Refund 500 cents of A-1?")
        page.driver.refresh()
        approve = page.find("#turn .approval button")
        page.driver.save_screenshot(tmp_path / "approval.png")
        approve.click()
        assert model.accept_request()["messages"][-1]["content"] == "Refunded 500 cents of A-1."
        model.send_delta("stop", content="Done.")
        expected = ["Refund <b>A-1</b>", "One moment.", "Refunded 500 cents of A-1.", "Done."]
        assert page.wait("#history p", "Done.") == expected

        page.find("input").send_keys("Tell a story", Keys.ENTER)
        model.accept_request()
        model.send_delta(content="Once")
        page.wait("#turn .assistant", "Once")
        page.find("#stop").click()
        page.wait("#status", "Stopped.")
        wait_until(lambda: model.exchange.is_closed)
        assert page.texts("#history p") == [*expected, "Tell a story", "Once"]

    (agent,) = serving.admin("agents")
    assert serving.admin("state", agent=agent["id"])["refundable_cents"] == {"A-1": 2000}
    assert serving.admin("verify", agent=agent["id"]) == []
