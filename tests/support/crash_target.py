"""A host in a process of its own that makes transfers until it is killed."""

import asyncio

from perdure_host import Host


def make_transfers(data, batch, acknowledgements):
    async def main():
        async with Host(data) as host:

            async def make(transfer):
                method, arguments = transfer.method(host)
                await method.send(*arguments)
                acknowledgements.send(transfer.id)

            for transfer in batch:
                await make(transfer)
                await asyncio.sleep(0.002)
            await asyncio.Event().wait()

    asyncio.run(main())
