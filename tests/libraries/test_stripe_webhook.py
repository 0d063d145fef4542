"""Stripe's own verification of a webhook request, with `secret()` as the signing key."""

import hmac
import json
import signal
import time

import pytest

from perdure_conformance.server_process import ServerProcess

pytestmark = pytest.mark.xdist_group("libraries")
SIGNING_KEY, AGENT_ID = "whsec_dummy0123456789", 'PaymentEvents("a")'


def encode_event(event_id):
    return json.dumps({"id": event_id, "object": "event"}, ensure_ascii=False).encode()


def sign_body(body, signing_key=SIGNING_KEY, age_seconds=0):
    timestamp = int(time.time()) - age_seconds
    digest = hmac.new(signing_key.encode(), b"%d.%s" % (timestamp, body), "sha256").hexdigest()
    return {"Stripe-Signature": f"t={timestamp},v1={digest}"}


def post_event(serving, body, headers):
    return serving.post("/webhook/PaymentEvents/a/on_payment", body, **headers)


def list_event_ids(serving):
    return serving.post("/call/PaymentEvents/a/list_event_ids").json


def test_stripe_accepts_a_genuine_event_and_rejects_forgeries(perdure, app_directory):
    perdure("secret", "set", "whsec", stdin=SIGNING_KEY)
    perdure("deploy", app_directory / "sdks.py")
    serving = ServerProcess(perdure)
    assert list_event_ids(serving) == []
    forged = encode_event("evt_forged")
    forged_headers = [
        {},
        sign_body(forged, "another key"),
        sign_body(forged, "{{secret.whsec}}"),
        sign_body(forged, age_seconds=3600),
        sign_body(encode_event("evt_other")),
    ]
    # The first round is screened. The second begins with a forgery that is exempt, since it follows a stored request.
    for event_id in ("evt_é", "evt_2"):
        for headers in forged_headers:
            assert post_event(serving, forged, headers).error == (422, "exception")
        body = encode_event(event_id)
        assert post_event(serving, body, sign_body(body)).status == 200

    serving.stop(signal.SIGKILL)
    # Replay needs no secret.
    perdure("secret", "unset", "whsec")
    serving = ServerProcess(perdure)
    assert list_event_ids(serving) == ["evt_é", "evt_2"]
    assert serving.admin("verify", agent=AGENT_ID) == []
