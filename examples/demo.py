"""Runs `payments.py` against a bank on this machine, kills the host with SIGKILL, and runs it again."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

INVOICES, KILL_AFTER = 6, 3
#: References, by idempotency key.
payments: dict[str, str] = {}


class Bank(BaseHTTPRequestHandler):
    """A mock bank. It deduplicates by idempotency key, since an interrupted request is sent again."""

    def do_POST(self) -> None:
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Idempotency-Key"]
        verdict = "was paid already" if key in payments else "paid"
        print(f"  bank: invoice {payment['invoice']} {verdict}, reference {payment['reference']}", flush=True)
        payments.setdefault(key, payment["reference"])
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def main() -> int:
    with HTTPServer(("127.0.0.1", 0), Bank) as bank, tempfile.TemporaryDirectory() as data:
        threading.Thread(target=bank.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{bank.server_port}"
        call = f'Payer("demo").pay("http://{address}", {INVOICES})'
        app = str(Path(__file__).with_name("payments.py"))
        run = [sys.executable, "-m", "perdure_host", "run", app, call, "--data", data, "--allow-net", address]

        print(f"$ perdure run examples/payments.py '{call}'", flush=True)
        with subprocess.Popen(run) as host:
            while len(payments) < KILL_AFTER:
                if host.poll() is not None:
                    return 1
                time.sleep(0.01)
            time.sleep(0.2)
            host.kill()
        print(f"$ kill -KILL {host.pid}\n$ perdure run examples/payments.py '{call}'", flush=True)
        result = subprocess.run(run, stdout=subprocess.PIPE, check=True, text=True).stdout
        print(result, end="")

    if json.loads(result) != list(payments.values()):
        print(f"The bank saw other payments: {payments}")
        return 1
    print(f"The agent finished with its own references, and each of the {len(payments)} invoices was paid once.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
