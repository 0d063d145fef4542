"""The examples that use vendors' SDKs, against the vendors' loopback server."""

import json
import re
import shlex

import pytest

from perdure_conformance.waiting import wait_until
from support import ROOT
from support.vendors import SECRETS, VendorServer, create_json_reply

pytestmark = pytest.mark.xdist_group("libraries")


def test_the_readme_commands_continue_a_conversation(perdure, app_directory):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    set_secret, run = (shlex.split(line, comments=True) for line in re.findall("^perdure (.*)", readme, re.M))
    with VendorServer() as vendor:
        # This app includes the example, and other tests share its build.
        perdure("build", app_directory / "pydantic_agents.py", "-o", "assistant.wasm")
        run[run.index("examples/assistant.py")] = "assistant.wasm"
        failed = perdure(*run, "--env", f"OPENAI_BASE_URL={vendor.url}", status=1)
        assert "perdure secret set openai" in failed.stderr.splitlines()[-1]
        perdure(*[word.replace("api.openai.com", "127.0.0.1") for word in set_secret], stdin=SECRETS["api"])
        assert perdure.json(*run) == perdure.json(*run) == ["Paris"]
    first_prompt, second_prompt = (json.loads(request.body)["input"] for request in vendor.seen("/responses"))
    assert second_prompt == f"{first_prompt}Assistant: Paris\n{first_prompt}"


def test_the_refunds_example_asks_once_and_refunds_once_through_a_kill(perdure, app_directory):
    content = json.dumps({"should_refund": True, "reply": "Sorry about the lamp."})
    completion = {"choices": [{"finish_reason": "stop", "message": {"role": "assistant", "content": content}}]}
    with VendorServer() as vendor:
        vendor.routes["/chat/completions"] = lambda request: create_json_reply(completion)
        vendor.hold("/v1/refunds", answer=False)
        for name in ("openai", "stripe"):
            perdure("secret", "set", name, "--for", "127.0.0.1", stdin=SECRETS["api"])
            perdure("config", "set", f"{name}_url", vendor.url)
        # This app includes the example, and other tests share its build.
        perdure("build", app_directory / "pydantic_agents.py", "-o", "refunds.wasm")
        command = "run", "refunds.wasm", 'Ticket("ch_1").handle("The lamp is broken.")'
        process = perdure.start(*command)
        wait_until(lambda: vendor.seen("/v1/refunds"))
        process.kill()
        process.wait()

        vendor.routes["/v1/refunds"] = lambda request: create_json_reply({"id": "re_1", "object": "refund"})
        assert perdure.json(*command) == ["Sorry about the lamp."]
    assert len(vendor.seen("/chat/completions")) == 1
    first_attempt, second_attempt = vendor.seen("/v1/refunds")
    assert first_attempt.key == second_attempt.key
