"""Imports that take a range of the guest's memory."""

import pytest
from wasmtime import wat2wasm

from perdure_host import wasm
from perdure_host.errors import Trap
from perdure_host.wasm.compilation import compile_to

WASM_PAGE = 1 << 16
# A guest declares the types of its imports, so it can also pass negative numbers.
COMPONENT = """(component
  (import "a:b/host" (instance $host
    (export "reverse" (func (param "address" {type}) (param "length" {type}) (result s32)))))
  (core func $reverse (canon lower (func $host "reverse")))
  (core module $guest
    (import "host" "reverse" (func $reverse (param i32 i32) (result i32)))
    {memory}
    (func (export "reverse") (param i32 i32) (result i32) (call $reverse (local.get 0) (local.get 1))))
  (core instance $core (instantiate $guest (with "host" (instance (export "reverse" (func $reverse))))))
  (func $run (param "address" s32) (param "length" s32) (result s32) (canon lift (core func $core "reverse")))
  (instance $api (export "reverse" (func $run)))
  (export "a:b/c" (instance $api)))"""
MEMORY = '(memory 1) (data (i32.const 65533) "abc")'


class Guest(wasm.Instance):
    def __init__(self, tmp_path, type_name="u32", memory=MEMORY):
        compile_to(tmp_path / "code", bytes(wat2wasm(COMPONENT.format(type=type_name, memory=memory))), "winch")
        table = {"a:b/host#reverse": wasm.Import(Guest.reverse_buffer, takes_buffer=True)}
        program = wasm.Program(wasm.load_compiled(tmp_path / "code", "winch"), None, table)
        super().__init__(program, self, 1 << 30)
        self.received = []

    async def enforce_cpu_limit(self, busy_seconds):
        pass

    def reverse_buffer(self, buffer):
        self.received.append(bytes(buffer))
        buffer[:] = self.received[-1][::-1]
        return len(buffer)


async def test_a_handler_reads_and_writes_up_to_the_last_byte(tmp_path):
    guest = Guest(tmp_path)
    await guest.start()
    ranges = [(WASM_PAGE - 3, 3), (WASM_PAGE - 4, 4), (WASM_PAGE, 0)]
    assert [await guest.call("a:b/c#reverse", *each) for each in ranges] == [3, 4, 0]
    assert guest.received == [b"abc", b"\0cba", b""]
    guest.close()


@pytest.mark.parametrize(
    ("type_name", "memory", "address", "length"),
    [
        ("u32", MEMORY, WASM_PAGE - 3, 4),
        ("u32", MEMORY, WASM_PAGE + 1, 0),
        ("u32", MEMORY, -1, 2),
        ("u32", MEMORY, 1, -1),
        ("s32", MEMORY, -1, 2),
        ("s32", MEMORY, 8, -1),
        ("u32", "", 0, 0),
    ],
)
async def test_a_range_outside_the_memory_traps(tmp_path, type_name, memory, address, length):
    guest = Guest(tmp_path, type_name, memory)
    await guest.start()
    with pytest.raises(Trap, match="outside its memory"):
        await guest.call("a:b/c#reverse", address, length)
    assert guest.received == []
    guest.close()
