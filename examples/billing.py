"""Bills customers with activities: PostgreSQL through psycopg, statistics with NumPy, and mail over SMTP.

pip install numpy "psycopg[binary]"
export BILLING_DSN=postgresql://localhost/billing BILLING_SMTP=localhost:1025
perdure run examples/billing.py 'Billing("ada@example.com").bill({"number": "A-1", "cents": 990})'
"""

import os
import smtplib
from dataclasses import dataclass
from email.message import EmailMessage

import numpy
import psycopg

from perdure import activity, agent, idempotency_key, retry, start

# The agent uses none of this, so it runs only in the host's worker processes.
DSN = os.environ["BILLING_DSN"]
QUANTILES = numpy.array([0.5, 0.9])


@dataclass
class Invoice:
    number: str
    cents: int


class DuplicateInvoice(Exception):
    pass


@activity(
    retry=retry.exponential("1s").max_retries(5),
    retry_on=(psycopg.OperationalError,),
    timeout="1m",
    errors=(DuplicateInvoice,),
)
def insert_invoice(customer: str, invoice: Invoice) -> None:
    with psycopg.connect(DSN) as connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS invoices (key uuid PRIMARY KEY, number text UNIQUE, customer text, cents int)"
        )
        try:
            # An attempt that is repeated after a crash has the same key, and so inserts nothing.
            connection.execute(
                "INSERT INTO invoices VALUES (%s, %s, %s, %s) ON CONFLICT (key) DO NOTHING",
                (idempotency_key(), invoice.number, customer, invoice.cents),
            )
        except psycopg.errors.UniqueViolation:
            raise DuplicateInvoice(invoice.number) from None


@activity
def compute_quantiles(amounts: list[int]) -> list[float]:
    return [float(value) for value in numpy.quantile(amounts, QUANTILES)]


@activity(retry=retry.exponential("1m").clamp("1m", "1h").within("2d"), retry_on=(OSError,), timeout="1m")
def send_invoice(customer: str, invoice: Invoice) -> None:
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "billing@example.com", customer, f"Invoice {invoice.number}"
    # SMTP has no idempotency, but a mailbox can discard a repeated Message-ID.
    message["Message-ID"] = f"<{idempotency_key()}@example.com>"
    message.set_content(f"Please pay {invoice.cents / 100:.2f}.")
    with smtplib.SMTP(os.environ["BILLING_SMTP"]) as smtp:
        smtp.send_message(message)


@agent(snapshot="every(10)")
class Billing:
    customer: str
    amounts: list[int] = []

    def __init__(self, customer: str) -> None:
        self.customer = customer

    def bill(self, invoice: Invoice) -> list[float] | None:
        """Returns the median and the 90th percentile of the amounts, or None if the invoice exists already."""
        try:
            insert_invoice(self.customer, invoice)
        except DuplicateInvoice:
            return None
        self.amounts.append(invoice.cents)
        quantiles = start(compute_quantiles, self.amounts)
        send_invoice(self.customer, invoice)
        return quantiles.result()
