"""The billing example against real PostgreSQL and SMTP servers, and activities under each way of running a host."""

import asyncio
import email
import importlib.util
import socket
import sys
from datetime import timedelta

import psutil
import pytest
from aiosmtpd.controller import Controller

from perdure import agent_id, config, idempotency_key
from perdure_conformance.server import Reply
from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until, wait_until_async
from perdure_conformance.world import GUESTS
from perdure_host import Host, InvocationError, PerdureError
from perdure_host.api.development import deploy_edit
from perdure_host.build import Source
from support import EXAMPLES
from support.apps import write_files

pytestmark = pytest.mark.xdist_group("activities")
BILLING = EXAMPLES / "billing.py"
EDITED_APP = """
import helper
from perdure import activity, agent

@activity
def compute() -> str:
    from email.message import Message

    return helper.VALUE

@agent
class Job:
    def run(self) -> str:
        return compute()
"""


class Mailbox:
    """An SMTP server that defers the first `deferral_count` messages."""

    def __init__(self):
        self.messages, self.deferral_count = [], 0

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(email.message_from_bytes(envelope.content))
        return "451 Try again later" if len(self.messages) <= self.deferral_count else "250 OK"


@pytest.fixture
def mailbox(postgres, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    controller = Controller(handler := Mailbox(), hostname="127.0.0.1", port=port, server_hostname="localhost")
    controller.start()
    monkeypatch.setenv("BILLING_SMTP", f"127.0.0.1:{port}")
    monkeypatch.setenv("BILLING_DSN", postgres.url)
    postgres.query("DROP TABLE IF EXISTS invoices")
    yield handler
    controller.stop()


@pytest.fixture
def billing(monkeypatch):
    """The example, imported natively."""
    monkeypatch.setenv("BILLING_DSN", "unused")
    spec = importlib.util.spec_from_file_location("billing", BILLING)
    monkeypatch.setitem(sys.modules, "billing", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def list_workers():
    return [child for child in psutil.Process().children() if "activities.worker" in " ".join(child.cmdline())]


def test_the_example_bills_once_through_a_crash_and_a_mail_outage(perdure_host, postgres, mailbox):
    perdure_host.deploy(BILLING)
    assert not list_workers()
    customer = perdure_host.agent("Billing", "ada@example.com")
    assert customer.bill({"number": "A-1", "cents": 1000}) == [1000, 1000]
    assert customer.bill({"number": "A-1", "cents": 5}) is None

    mailbox.deferral_count, began = 4, perdure_host.now
    customer.bill.with_key("k").send({"number": "A-2", "cents": 2000})
    perdure_host.settle()
    perdure_host.crash()
    assert not list_workers()
    assert customer.bill.with_key("k")({"number": "A-2", "cents": 2000}) == [1500, 1900]
    assert perdure_host.now - began >= timedelta(minutes=1 + 2 + 4)
    assert postgres.query("SELECT number, cents FROM invoices ORDER BY 1") == [("A-1", 1000), ("A-2", 2000)]
    assert [message["Subject"] for message in mailbox.messages] == ["Invoice A-1"] + ["Invoice A-2"] * 4
    assert len({message["Message-ID"] for message in mailbox.messages}) == 2


def test_a_failure_to_import_is_the_attempts_failure(perdure_host, monkeypatch):
    monkeypatch.delenv("BILLING_DSN", raising=False)
    perdure_host.deploy(BILLING)
    with pytest.raises(InvocationError, match="ActivityError: KeyError: 'BILLING_DSN'"):
        perdure_host.agent("Billing", "ada").bill({"number": "A-1", "cents": 1})


def test_a_test_replaces_activities(perdure_host, billing):
    calls = []

    def insert_invoice(customer, invoice):
        calls.append((invoice, agent_id(), config("region"), idempotency_key()))
        if invoice.number == "used":
            raise billing.DuplicateInvoice(invoice.number)
        if len(calls) == 1:
            raise billing.psycopg.OperationalError

    async def compute_quantiles(amounts: list[int]) -> list[float]:
        return [len(amounts)]

    with pytest.raises(PerdureError, match="no activity 'compute_quantiles' is deployed"):
        perdure_host.replace_activity("compute_quantiles", compute_quantiles)
    with pytest.raises(TypeError, match="not an @activity function"):
        perdure_host.replace_activity(insert_invoice, insert_invoice)
    perdure_host.replace_activity(billing.insert_invoice, insert_invoice)
    perdure_host.replace_activity(billing.send_invoice, lambda *_: None)
    perdure_host.deploy(BILLING, env={"region": "eu"})
    perdure_host.replace_activity("compute_quantiles", compute_quantiles)
    perdure_host.crash()

    customer, invoice = perdure_host.agent("Billing", "ada"), billing.Invoice("A-1", 5)
    assert customer.bill(invoice) == [1]
    assert calls == [(invoice, 'Billing("ada")', "eu", calls[0][3])] * 2
    assert customer.bill(billing.Invoice("used", 5)) is None and len(calls) == 3
    assert not list_workers()


def test_another_host_repeats_the_attempt_of_a_killed_one(perdure, database, server):
    perdure.env |= {f"PERDURE_{name.upper()}": value for name, value in database.items()}
    perdure.env |= {"PERDURE_LEASE_SECONDS": "2"}
    server.routes["/a"] = lambda request: Reply(b"hang" if request.number == 1 else b"ok")
    first = ServerProcess(perdure, GUESTS / "activities")
    arguments = {"name": "once", "url": f"{server.url}/a"}
    assert first.post("/send/Biller/a/run", arguments, key="k").status == 202
    wait_until(lambda: server.seen("/a/child"))
    second = ServerProcess(perdure, "--allow-activities")
    first.process.kill()
    assert second.post("/call/Biller/a/run", arguments, key="k").json == ["ok"]
    assert len(server.seen("/a")) == 2 and len({request.key for request in server.requests}) == 1
    second.stop()

    untrusting = ServerProcess(perdure)
    assert untrusting.post("/call/Biller/a/run", arguments).error[1] == "activities-not-allowed"
    assert len(server.seen("/a")) == 2


async def test_each_edit_under_watch_has_its_own_activities(tmp_path, monkeypatch):
    # A worker must import neither the current files, nor the app in place of the standard library's `email`.
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    app = write_files(tmp_path, {"email.py": EDITED_APP, "helper.py": "import numpy\nVALUE = str(numpy.ones(2).sum())"})
    async with Host(tmp_path / "data", max_activity_workers=1) as host:
        await deploy_edit(host, Source(app))
        old, new = (host.agent("Job")[f"00000000-0000-4000-8000-00000000000{index}"] for index in (1, 2))
        assert await old.run() == "2.0"

        write_files(tmp_path, {"helper.py": "import absent_package\nVALUE = absent_package.VALUE"})
        with pytest.raises(PerdureError, match=r"the host lacks: 'absent_package' \(helper.py:1\)"):
            await deploy_edit(host, Source(app))
        write_files(tmp_path, {"helper.py": "VALUE = 'edited'"})
        assert (await deploy_edit(host, Source(app))).revision.number == 2

        # The two revisions take turns on the one worker.
        assert await asyncio.gather(new.run(), old.run(), new.run()) == ["edited", "2.0", "edited"]
        assert len(list_workers()) == 1
    await wait_until_async(lambda: not list_workers())
