import asyncio

import pytest

from perdure import CompensationError, remote, saga


def fail(message):
    raise OSError(message)


def test_a_block_that_succeeds_undoes_nothing():
    undone = []
    with saga() as undo:
        undo(undone.append, 1)
    assert undone == []
    with pytest.raises(RuntimeError, match="inside"):
        undo(undone.append, 2)


def test_every_compensation_is_tried_and_failures_are_reported():
    undone = []
    with pytest.raises(CompensationError, match="fail raised") as info, saga() as undo:
        undo(undone.append, 1)
        undo(fail, message="a")
        undo(undone.append, 2)
        undo(fail, "b")
        raise KeyError("step")
    assert undone == [2, 1]
    assert [str(error) for error in info.value.exceptions] == ["b", "a"]
    assert isinstance(info.value.__cause__, KeyError)


def test_a_failed_call_to_another_agent_is_reported_by_its_name():
    class Stock:
        def release(self) -> None: ...

    with pytest.raises(CompensationError, match=r"Stock\.release raised"), saga() as undo:
        undo(remote(Stock)().release)
        raise KeyError


def test_an_async_compensation_is_never_dropped_by_a_plain_block():
    with pytest.raises(TypeError, match="async with"), saga() as undo:
        undo(asyncio.sleep, 0)
    with pytest.raises(CompensationError, match="async with"), saga() as undo:
        undo(lambda: asyncio.sleep(0))
        raise KeyError


def test_cancelling_does_not_cut_a_compensation_short():
    undone = []

    async def main():
        async def release(name):
            task.cancel()
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            undone.append(name)

        task = asyncio.current_task()
        async with saga() as undo:
            undo(release, "a")
            undo(release, "b")
            raise KeyError

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert undone == ["b", "a"]
