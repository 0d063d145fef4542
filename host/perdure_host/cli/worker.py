"""The entry point of a worker process of `perdure serve --workers`."""

import gc
import sys

from .context import report_errors
from .serve import deploy_and_report
from .terminal import Terminal


def run_worker(channel_descriptor: int) -> None:
    # As in `serve`, the server re-enables the collector after start-up.
    gc.disable()
    import uvloop

    from ..server.lifecycle import reserve_descriptors
    from ..server.workers.member import SupervisorClient
    from . import logs

    async def serve_as_worker() -> None:
        client = await SupervisorClient.connect(channel_descriptor)
        logs.start_logging(client.start.settings.log_format)
        await client.serve(deploy_and_report, on_progress=logs.report_progress, on_output=logs.log_output)

    reserve_descriptors()
    with report_errors(Terminal()):
        try:
            uvloop.run(serve_as_worker())
        finally:
            logs.flush_log()


if __name__ == "__main__":
    run_worker(int(sys.argv[1]))
