"""Merging a component's core modules must not change what it computes."""

import pytest
from wasmtime import Config, Engine, Store, WasmtimeError, wat2wasm
from wasmtime.component import Component, Linker

from perdure_host.build.extensions.binary import WasmModule, read_sections
from perdure_host.build.merging.component import CORE_MODULE_SECTION, merge_core_modules

# Each module has its types, globals and tags in another order, so that an index that is not translated is wrong.
COMPONENT = """(component
  (import "double" (func $double (param "a" s32) (result s32)))
  (core module $env
    (type (func (param f64 f64)))
    (memory (export "memory") 1)
    (table (export "table") 8 funcref)
    (tag (export "error") (param i32))
    (global (export "table_base") i32 (i32.const 3))
    (global (export "address") (mut i32) (i32.const 1024))
    (global (export "counter") (mut i32) (i32.const -70))
    (func (export "square") (param i32) (result i32) (i32.mul (local.get 0) (local.get 0)))
    (func (export "unused") (global.set 1 (i32.const 0))))
  (core module $library
    (type $pair (func (param i32) (result i32 i32)))
    (type $unary (func (param i32) (result i32)))
    (import "host" "double" (func $double (type $unary)))
    (import "env" "square" (func $square (type $unary)))
    (import "env" "memory" (memory 1))
    (import "env" "table" (table $table 0 funcref))
    (import "env" "counter" (global $counter (mut i32)))
    (import "env" "address" (global $address (mut i32)))
    (import "env" "table_base" (global $table_base i32))
    (import "env" "error" (tag $error (param i32)))
    (tag $other)
    (table $own 1 funcref)
    (global $offset i32 (i32.add (global.get $table_base) (i32.const 100)))
    (elem (table $table) (global.get $table_base) func $double $negate $square)
    (elem declare func $increment)
    (func $negate (type $unary) (i32.sub (i32.const 0) (local.get 0)))
    (func $increment (type $unary) (i32.add (local.get 0) (i32.const 1)))
    (func (export "run") (param $a i32) (result i32) {body} {extra}))
  (core instance $env (instantiate $env))
  (core func $lowered (canon lower (func $double)))
  (core instance $library (instantiate $library
    (with "env" (instance $env)) (with "host" (instance (export "double" (func $lowered))))))
  (func (export "run") (param "a" s32) (result s32) (canon lift (core func $library "run"))))"""
BODIES = {
    "calls": "(call $square (call $double (call $negate (local.get $a))))",
    "a tail call": "(return_call $square (local.get $a))",
    "indirect calls": "(call_indirect $table (type $unary) (i32.const 7) (local.get $a))",
    "a shared variable": "(global.set $counter (i32.add (global.get $counter) (local.get $a))) (global.get $counter)",
    "constants": "(i32.store offset=16 (global.get $address) (global.get $offset)) (i32.load (i32.const 1040))",
    "table instructions": """(drop (table.grow $own (ref.func $increment) (local.get $a)))
        (table.set $table (i32.const 0) (table.get $own (i32.const 1)))
        (call_indirect $table (type $unary) (table.size $own) (i32.const 0))""",
    "a block with a type index": "(local.get $a) (block (type $pair) (i32.const 16)) (i32.shl)",
    "a branch table": """(block (block (br_table 0 1 0 1 (local.get $a))) (return (call $square (i32.const 35))))
        (call $negate (i32.const 36))""",
    "exceptions": """(block $outer (result i32) (block $inner
        (try_table (catch $other $inner) (catch $error $outer) (if (local.get $a) (then (throw $error (local.get $a))))
          (throw $other))) (i32.const -1))""",
    # The immediates have the bytes of `call` and `global.get`.
    "long immediates": """(i32.add (i32.trunc_sat_f64_s (f64.const 0x1.0102310231023p+20))
        (i32x4.extract_lane 1 (i32x4.add (i32x4.splat (local.get $a)) (v128.const i32x4 16 0x23102310 35 16))))""",
}


def assemble_component(body, extra=""):
    return bytes(wat2wasm(COMPONENT.format(body=body, extra=extra)))


def collect_outcomes(component):
    config = Config()
    config.wasm_exceptions = True
    engine, outcomes = Engine(config), []
    linker, compiled = Linker(engine), Component(engine, component)
    with linker.root() as root:
        root.add_func("double", lambda store, value: 2 * value)
    for argument in range(7):
        store = Store(engine)
        function = linker.instantiate(store, compiled).get_func(store, "run")
        try:
            outcomes.append([function(store, argument) for _ in range(2)])
        except WasmtimeError as error:
            outcomes.append(str(error).strip().splitlines()[-1])
    return outcomes


@pytest.mark.parametrize("body", BODIES.values(), ids=list(BODIES))
def test_a_merged_component_has_the_same_outcomes(body):
    component = assemble_component(body)
    expected = collect_outcomes(component)
    assert any(isinstance(outcome, list) for outcome in expected)
    assert collect_outcomes(merge_core_modules(component)) == expected


def test_the_merged_module_has_no_import_and_no_unreachable_function():
    merged = merge_core_modules(assemble_component(BODIES["constants"]))
    module, _ = (WasmModule(content) for kind, content in read_sections(merged) if kind == CORE_MODULE_SECTION)
    # `run`, and the three functions in the table.
    assert (module.imports, len(module.bodies)) == ([], 4)


@pytest.mark.parametrize(
    "extra", ["(elem.drop 0)", "(drop (ref.null $unary))", "(drop (i32.atomic.load (i32.const 0)))"]
)
def test_an_unsupported_instruction_is_refused(extra):
    with pytest.raises(ValueError, match="is not supported"):
        merge_core_modules(assemble_component("(i32.const 0)", extra))
