;; Sets PYTHONHASHSEED before the guest's interpreter starts, since componentize-py passes it no environment.
;; The build replaces the ten zeros with the seed.
(module
  (@dylink.0 (mem-info (memory 32 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__memory_base" (global $base i32))
  (import "env" "setenv" (func $setenv (param i32 i32 i32) (result i32)))
  (data (global.get $base) "PYTHONHASHSEED\00 " "0000000000\00")
  (func (export "__wasm_call_ctors")
    (drop (call $setenv (global.get $base) (i32.add (global.get $base) (i32.const 16)) (i32.const 1)))))
