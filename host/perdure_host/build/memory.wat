;; The extension module `_perdure_memory`, which the build links into each guest. It has two attributes, `low` and
;; `high`: writable views of the two halves of linear memory. `perdure._introspection.memory` is its only user.
(module
  (@dylink.0 (mem-info (memory 128 2)))
  (import "env" "memory" (memory 0))
  (import "env" "__memory_base" (global $base i32))
  (import "env" "PyModule_Create2" (func $create_module (param i32 i32) (result i32)))
  (import "env" "PyModule_Add" (func $add_attribute (param i32 i32 i32) (result i32)))
  (import "env" "PyMemoryView_FromMemory" (func $create_view (param i32 i32 i32) (result i32)))

  ;; Three names, each in 16 bytes, and then a zeroed PyModuleDef.
  (data (global.get $base) "_perdure_memory\00" "low\00            " "high\00           ")

  (func $add_view (param $module i32) (param $name_offset i32) (param $address i32)
    (drop (call $add_attribute
      (local.get $module)
      (i32.add (global.get $base) (local.get $name_offset))
      ;; 0x200 is PyBUF_WRITE.
      (call $create_view (local.get $address) (i32.const 0x7ffffffc) (i32.const 0x200)))))

  (func (export "PyInit__perdure_memory") (result i32) (local $definition i32) (local $module i32)
    (local.set $definition (i32.add (global.get $base) (i32.const 48)))
    (memory.fill (local.get $definition) (i32.const 0) (i32.const 80))
    ;; m_name, and an m_size of -1.
    (i32.store offset=20 (local.get $definition) (global.get $base))
    (i32.store offset=28 (local.get $definition) (i32.const -1))
    ;; 1013 is PYTHON_API_VERSION.
    (local.set $module (call $create_module (local.get $definition) (i32.const 1013)))
    (call $add_view (local.get $module) (i32.const 16) (i32.const 0))
    (call $add_view (local.get $module) (i32.const 32) (i32.const 0x80000000))
    (local.get $module)))
