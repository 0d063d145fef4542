"""Splitting a component's memory image from its code, and recycling the memories that are mapped from it."""

import asyncio
import mmap
import os
import random
import sys

import pytest
from wasmtime import wat2wasm

from perdure_host import wasm
from perdure_host.build.memory_image import split_memory_image
from perdure_host.errors import LimitExceeded, Trap
from perdure_host.revisions.programs import load_program
from perdure_host.wasm import linear_memory

WASM_PAGE = 1 << 16
COMPONENT = """(component
  (core module $owner (memory (export "memory") {page_count}) (data (i32.const 70000) "{text}") {extra})
  (core module $adapter
    (import "env" "memory" (memory 1))
    (global $state (mut i32) (i32.const {state}))
    (func (export "reset_adapter_state"))
    (func (export "state") (result i32) global.get $state)
    (func (export "load") (param i32) (result i32) (i32.load8_u (local.get 0)))
    (func (export "store") (param i32) (result i32) (i32.store8 (local.get 0) (i32.const 255)) i32.const 0)
    (func (export "grow") (param i32) (result i32) (memory.grow (local.get 0))))
  (core instance $env (instantiate $owner))
  (core instance $core (instantiate $adapter (with "env" (instance $env))))
  (func $state (result s32) (canon lift (core func $core "state")))
  (func $load (param "a" u32) (result s32) (canon lift (core func $core "load")))
  (func $store (param "a" u32) (result s32) (canon lift (core func $core "store")))
  (func $grow (param "a" u32) (result s32) (canon lift (core func $core "grow")))
  (instance $api (export "state" (func $state)) (export "load" (func $load))
    (export "store" (func $store)) (export "grow" (func $grow)))
  (export "a:b/c" (instance $api)))"""


def assemble_component(text="A", state=7, page_count=4, extra=""):
    return bytes(wat2wasm(COMPONENT.format(text=text, state=state, page_count=page_count, extra=extra)))


class Guest(wasm.Instance):
    def __init__(self, program, max_memory_bytes=1 << 30):
        super().__init__(program, self, max_memory_bytes, wasm.MemoryAccount(wasm.MemoryBudget(1 << 30)))

    async def enforce_cpu_limit(self, busy_seconds):
        pass

    async def run_export(self, name, *arguments):
        return await self.call(f"a:b/c#{name}", *arguments)


async def load_component(directory, name, component, on_progress=lambda _: None):
    return await load_program(directory / name, lambda: component, "winch", False, on_progress)


async def start_guest(program, **options):
    guest = Guest(program, **options)
    await guest.start()
    return guest


async def test_components_that_differ_in_their_image_share_one_compilation(tmp_path):
    progress = []
    for text, state, page_count in ("A", 7, 4), ("B", -123456, 9):
        program = await load_component(tmp_path, text, assemble_component(text, state, page_count), progress.append)
        guest = await start_guest(program)
        assert await guest.run_export("load", 70000) == ord(text)
        assert await guest.run_export("load", 0) == 0
        assert await guest.run_export("state") == state
        assert await guest.run_export("grow", 0) == page_count
        guest.close()
    assert progress == ["Compiling to machine code"]


@pytest.mark.parametrize("extra", ['(data "passive")', "(func $start) (start $start)", "(memory 1)"])
async def test_a_component_with_another_structure_runs_unsplit(tmp_path, extra):
    component = assemble_component(extra=extra)
    assert split_memory_image(component) == (component, b"")
    guest = await start_guest(await load_component(tmp_path, "a", component))
    assert await guest.run_export("load", 70000) == ord("A")
    guest.close()


@pytest.mark.skipif(sys.platform != "linux", reason="recycling needs the page map")
async def test_a_recycled_memory_keeps_nothing_of_its_last_instance(tmp_path):
    component = assemble_component(page_count=40)
    program, generator, addresses = await load_component(tmp_path, "a", component), random.Random(1), set()
    expected = bytes(4) + split_memory_image(component).image[4:]
    for _ in range(20):
        guest = await start_guest(program)
        (memory,) = guest.linear_memories
        addresses.add(memory.address)
        assert wasm.capi.MEMORY[memory.address : memory.address + memory.size] == expected
        assert await guest.run_export("grow", 1) == 40
        assert await guest.run_export("load", 40 * WASM_PAGE) == 0
        for address in 40 * WASM_PAGE, *generator.sample(range(41 * WASM_PAGE), 30):
            await guest.run_export("store", address)
        guest.close()
    assert len(addresses) == 1
    assert memory.retained_bytes > 100 * mmap.PAGESIZE

    guest = await start_guest(program)
    with pytest.raises(Trap, match="out of bounds"):
        await guest.run_export("load", 40 * WASM_PAGE)
    guest.close()


@pytest.mark.skipif(sys.platform != "linux", reason="recycling needs the page map")
@pytest.mark.parametrize("is_offloaded", [False, True])
async def test_a_new_page_is_reset_after_instances_that_caused_no_page_fault(tmp_path, monkeypatch, is_offloaded):
    component = assemble_component(page_count=40)
    program, scanned_addresses = await load_component(tmp_path, "a", component), []
    expected, mark_pages = bytes(4) + split_memory_image(component).image[4:], linear_memory._mark_private_pages

    def record_scan(pagemap, address, size):
        scanned_addresses.append(address)
        return mark_pages(pagemap, address, size)

    monkeypatch.setattr(linear_memory, "_mark_private_pages", record_scan)
    for index in range(100):
        guest = await start_guest(program)
        (memory,) = guest.linear_memories
        assert wasm.capi.MEMORY[memory.address : memory.address + memory.size] == expected
        await guest.run_export("store", WASM_PAGE + index)
        if index % 10 == 9:
            program.bulk_growth_by_label["store"] = int(is_offloaded)
            await guest.call("a:b/c#store", (2 + index // 10) * WASM_PAGE, label="store")
        guest.close()
    assert 10 < scanned_addresses.count(memory.address) < 50


@pytest.mark.skipif(sys.platform != "linux", reason="recycling needs the page map")
async def test_a_page_that_was_read_from_the_disk_for_a_write_is_reset(tmp_path):
    program = await load_component(tmp_path, "a", assemble_component(page_count=400))
    os.fsync(program.image.descriptor)
    for page_index in range(10, 400, 40):
        for _ in range(5):
            guest = await start_guest(program)
            await guest.run_export("store", WASM_PAGE)
            guest.close()
        # Writing to a page that is not cached is a major fault, and no minor one.
        os.posix_fadvise(program.image.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        guest = await start_guest(program)
        await guest.run_export("store", page_index * WASM_PAGE)
        guest.close()
        guest = await start_guest(program)
        assert await guest.run_export("load", page_index * WASM_PAGE) == 0
        guest.close()


async def test_live_instances_share_no_memory(tmp_path):
    program = await load_component(tmp_path, "a", assemble_component())
    first, second = await asyncio.gather(start_guest(program), start_guest(program))
    await first.run_export("store", 70000)
    assert await second.run_export("load", 70000) == ord("A")
    first.close()
    second.close()


async def test_the_memory_limit_covers_the_image(tmp_path):
    program = await load_component(tmp_path, "a", assemble_component())
    too_small = Guest(program, 3 * WASM_PAGE)
    with pytest.raises(LimitExceeded, match="max_memory_bytes"):
        await too_small.start()
    too_small.close()
    guest = await start_guest(program, max_memory_bytes=5 * WASM_PAGE)
    assert [await guest.run_export("grow", 1) for _ in range(2)] == [4, -1]
    guest.close()
