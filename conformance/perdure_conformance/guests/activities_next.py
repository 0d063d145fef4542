"""The revision that follows `activities`, with another body and retry policy for `run_hourly`."""

from perdure import ActivityError, Future, activity, agent, idempotency_key


@activity
def run_hourly(url: str) -> str:
    return f"fixed {idempotency_key()}"


@agent(snapshot="every(1)")
class Biller:
    pending: Future[str] | None = None
    replies: list[str] = []

    def __init__(self, name: str) -> None:
        pass

    def run(self, name: str, *, url: str, count: int = 1) -> list[str] | dict[str, str]:
        try:
            for _ in range(count):
                self.replies.append(run_hourly(url))
        except ActivityError as error:
            return vars(error)
        return self.replies
