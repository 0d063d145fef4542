"""A loopback server that speaks the protocols of OpenAI, Anthropic, Stripe and S3, and checks their credentials."""

import hashlib
import hmac
import json
import re
import threading
from urllib.parse import parse_qs, parse_qsl, quote, urlsplit

from perdure_conformance.server import Reply, Server
from perdure_conformance.waiting import TIMEOUT_SECONDS

SECRETS = {"api": "sk_test_dummy0123456789", "aws-id": "DUMMYACCESSKEYID", "aws-key": "dummy/secret+access+key"}
CITY = {"name": "Paris", "population": 5000}


def create_json_reply(body, status=200, **headers):
    return Reply(json.dumps(body).encode(), status, {"Content-Type": "application/json", **headers})


def create_event_reply(events):
    lines = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}" for event in events
    ]
    return Reply("\n\n".join([*lines, ""]).encode(), headers={"Content-Type": "text/event-stream"})


def complete_chat(body):
    message = {"role": "assistant", "content": json.dumps(CITY) if "response_format" in body else "Paris"}
    if body["messages"][-1]["role"] == "tool":
        message["content"] = f"{body['messages'][-1]['content']} people"
    elif body.get("tools"):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"city": "Paris"}'}
        message |= {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    envelope = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
    if body.get("stream"):
        choices = [{"index": 0, "delta": {"content": text}} for text in ("Pa", "ris")]
        return create_event_reply(envelope | {"object": "chat.completion.chunk", "choices": [each]} for each in choices)
    choice = {"index": 0, "message": message, "finish_reason": "stop" if message["content"] else "tool_calls"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return create_json_reply(envelope | {"object": "chat.completion", "choices": [choice], "usage": usage})


def create_response(body):
    last_item = {} if isinstance(body["input"], str) else body["input"][-1]
    text = f"{last_item['output']} people" if "output" in last_item else "Paris"
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    if body.get("tools") and "output" not in last_item:
        name = body["tools"][0]["name"]
        item = {"type": "function_call", "call_id": "call_1", "name": name, "arguments": '{"city": "Paris"}'}
    envelope = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"], "status": "completed"}
    return create_json_reply(envelope | {"output": [item]})


def create_message(body):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
    if not body.get("stream"):
        return create_json_reply(message | {"content": [{"type": "text", "text": "Paris"}], "stop_reason": "end_turn"})
    return create_event_reply(
        [
            {"type": "message_start", "message": message | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Paris"}},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]
    )


LLM_ROUTES = {"/chat/completions": complete_chat, "/responses": create_response, "/v1/messages": create_message}


def derive_signing_keys(scope):
    """Return each key of the Signature Version 4 chain for `scope`, which is `date/region/service/aws4_request`."""
    keys = [f"AWS4{SECRETS['aws-key']}".encode()]
    for part in scope.split("/"):
        keys.append(hmac.digest(keys[-1], part.encode(), "sha256"))
    return keys


def is_signature_valid(request):
    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    access_key_id, scope, signed_names, signature = re.fullmatch(pattern, request.headers["Authorization"]).groups()
    url = urlsplit(request.path)
    query = "&".join(sorted(f"{name}={quote(value, safe='')}" for name, value in parse_qsl(url.query, True)))
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in signed_names.split(";"))
    parts = [request.method, url.path, query, headers, signed_names, request.headers["X-Amz-Content-SHA256"]]
    digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()
    text = "\n".join(["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, digest])
    expected = hmac.digest(derive_signing_keys(scope)[-1], text.encode(), "sha256").hex()
    return (access_key_id, signature) == (SECRETS["aws-id"], expected)


def decode_upload(request):
    """Return the body without the `aws-chunked` framing, which boto3 uses over HTTPS."""
    if request.headers["Content-Encoding"] != "aws-chunked":
        return request.body
    chunks, offset = [], 0
    while size := int(request.body[offset : (line_end := request.body.index(b"\r\n", offset))], 16):
        chunks.append(request.body[line_end + 2 : line_end + 2 + size])
        offset = line_end + size + 4
    return b"".join(chunks)


class VendorServer(Server):
    """Serves HTTPS if `context` is given. While `is_responding` is clear, it applies requests and holds the replies."""

    def __init__(self, context=None, port=0):
        super().__init__(port)
        if context:
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True, do_handshake_on_connect=False)
            self.url = f"https://127.0.0.1:{self.port}"
        self.is_responding = threading.Event()
        self.is_responding.set()
        #: The charges by idempotency key.
        self.charges = {}
        #: The replies that replace those to the next charges, after they are applied. None closes the connection.
        self.charge_failures = []
        self._object_parts = {}

    def echo(self, request):
        reply = self._route_request(request)
        self.is_responding.wait(TIMEOUT_SECONDS)
        return reply

    def _route_request(self, request):
        path = urlsplit(request.path).path
        if path.startswith("/bucket/"):
            return self._handle_object(request, path) if is_signature_valid(request) else Reply(status=403)
        if SECRETS["api"] not in (request.headers["X-Api-Key"], (request.headers["Authorization"] or "")[7:]):
            return create_json_reply({"error": {"message": "invalid API key"}}, 401)
        if path == "/v1/charges":
            amount = int(parse_qs(request.body.decode())["amount"][0])
            charge = self.charges.setdefault(request.key, {"id": f"ch_{request.number}", "amount": amount})
            reply = create_json_reply(charge | {"object": "charge"}, **{"Request-Id": f"req_{request.number}"})
            return self.charge_failures.pop(0) if self.charge_failures else reply
        if path not in LLM_ROUTES:
            return create_json_reply(CITY)
        reply = LLM_ROUTES[path](json.loads(request.body))
        # The CDN in front of the real APIs sets a cookie.
        reply.headers["Set-Cookie"] = f"__cf_bm={request.number}; path=/"
        return reply

    def _handle_object(self, request, path):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        parts = self._object_parts.setdefault(path, {})
        if request.method == "PUT":
            parts[int(query.get("partNumber", [0])[0])] = decode_upload(request)
            return Reply(headers={"ETag": '"etag"'})
        if request.method == "POST":
            return Reply(b"<Result><UploadId>upload</UploadId></Result>")
        return Reply(b"".join(parts[number] for number in sorted(parts)), headers={"ETag": '"etag"'})
