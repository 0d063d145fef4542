;; The extension module `_perdure_direct_io`. Loading it routes wasi-libc's `read` and `write` through
;; `perdure:agent/direct-io`, for Python, SQLite and all other C code. The driver loads it last, since that interface
;; does not exist during a build. If the host declines a call, libc's own stream repeats it and sets errno.
;;
;; libc dispatches each descriptor through a vtable. Where that has no stream getter, `read` calls its `recvfrom` and
;; `write` its `sendto`. These are the offsets in the libc of componentize-py 0.25.1:
;;
;;   table entry   0 data, 4 vtable
;;   vtable        4 get_read_stream, 8 get_write_stream, 24 seek, 28 close_streams, 68 recvfrom, 72 sendto,
;;                 88 poll_register
;;   file data     0 descriptor handle, 4 zeroed padding, 8 position, 16 flags (1 is O_APPEND)
;;   stdio data    0 file descriptor
(module
  (@dylink.0 (mem-info (memory 160 3) (table 5 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__indirect_function_table" (table 0 funcref))
  (import "env" "__memory_base" (global $base i32))
  (import "env" "__table_base" (global $table_base i32))
  (import "env" "descriptor_table_get_ref" (func $get_table_entry (param i32) (result i32)))
  (import "env" "__wasilibc_read" (func $read_stream (param i32 i32 i32) (result i32)))
  (import "env" "__wasilibc_write" (func $write_stream (param i32 i32 i32) (result i32)))
  (import "env" "__wasilibc_poll_ready" (func $set_poll_ready (param i32 i32)))
  (import "env" "PyModule_Create2" (func $create_module (param i32 i32) (result i32)))
  (import "perdure:agent/direct-io@1.0.0" "attach-file" (func $host_attach_file (param i32 i32)))
  (import "perdure:agent/direct-io@1.0.0" "read-file" (func $host_read_file (param i32 i64 i32 i32) (result i32)))
  (import "perdure:agent/direct-io@1.0.0" "write-file" (func $host_write_file (param i32 i64 i32 i32) (result i32)))
  (import "perdure:agent/direct-io@1.0.0" "write-output" (func $host_write_output (param i32 i32 i32) (result i32)))

  ;; At 0 is the module's name. At 32, 36 and 40 are libc's getters for file reads, file writes and stdio writes, at 28
  ;; its `seek`, and at 44 its `close_streams`. At 48 is the structure that a getter fills in, and at 80 a PyModuleDef.
  (data (global.get $base) "_perdure_direct_io\00")
  (elem (global.get $table_base) func $read_file $write_file $write_output $register_poll $seek_file)

  ;; Reads or writes through the stream from the getter at `getter_offset`.
  (func $use_stream (param $getter_offset i32) (param $data i32) (param $buffer i32) (param $length i32) (result i32)
    (local $stream i32)
    (local.set $stream (i32.add (global.get $base) (i32.const 48)))
    (if
      (call_indirect (param i32 i32) (result i32)
        (local.get $data) (local.get $stream) (i32.load (i32.add (global.get $base) (local.get $getter_offset))))
      (then (return (i32.const -1))))
    (if (result i32) (i32.eq (local.get $getter_offset) (i32.const 32))
      (then (call $read_stream (local.get $stream) (local.get $buffer) (local.get $length)))
      (else (call $write_stream (local.get $stream) (local.get $buffer) (local.get $length)))))

  ;; Advances the position by the host's `result`, or uses a stream if that is negative.
  (func $finish_transfer
    (param $result i32) (param $getter_offset i32) (param $file i32) (param $buffer i32) (param $length i32)
    (result i32)
    (if (i32.ge_s (local.get $result) (i32.const 0))
      (then
        (i64.store offset=8 (local.get $file)
          (i64.add (i64.load offset=8 (local.get $file)) (i64.extend_i32_u (local.get $result))))
        (return (local.get $result))))
    (call $use_stream (local.get $getter_offset) (local.get $file) (local.get $buffer) (local.get $length))
    ;; A stream has its own position, which the next direct transfer would not advance.
    (call_indirect (param i32) (local.get $file) (i32.load offset=44 (global.get $base))))

  ;; A file's id is the number of its handle. Its padding records that it has been attached.
  (func $get_file_id (param $file i32) (result i32)
    (if (i32.eqz (i32.load offset=4 (local.get $file)))
      (then
        (call $host_attach_file (i32.load (local.get $file)) (i32.load (local.get $file)))
        (i32.store offset=4 (local.get $file) (i32.const 1))))
    (i32.load (local.get $file)))

  (func $read_file (param $file i32) (param $buffer i32) (param $length i32) (param i32 i32 i32) (result i32)
    (call $finish_transfer
      (call $host_read_file
        (call $get_file_id (local.get $file)) (i64.load offset=8 (local.get $file))
        (local.get $buffer) (local.get $length))
      (i32.const 32) (local.get $file) (local.get $buffer) (local.get $length)))

  (func $write_file (param $file i32) (param $buffer i32) (param $length i32) (param i32 i32 i32) (result i32)
    (call $finish_transfer
      (call $host_write_file
        (call $get_file_id (local.get $file))
        (select
          (i64.const -1) (i64.load offset=8 (local.get $file))
          (i32.and (i32.load offset=16 (local.get $file)) (i32.const 1)))
        (local.get $buffer) (local.get $length))
      (i32.const 36) (local.get $file) (local.get $buffer) (local.get $length))
    ;; An append leaves the position at the end of the file (2 is SEEK_END).
    (if (i32.and (i32.load offset=16 (local.get $file)) (i32.ne (local.get $length) (i32.const 0)))
      (then (drop (call $seek_file (local.get $file) (i64.const 0) (i32.const 2))))))

  ;; libc's `seek` first moves an O_APPEND file to its end, so that a file opened with "a+" could not be read.
  (func $seek_file (param $file i32) (param $offset i64) (param $whence i32) (result i64) (local $flags i32)
    (local.set $flags (i32.load offset=16 (local.get $file)))
    (i32.store offset=16 (local.get $file) (i32.and (local.get $flags) (i32.const -2)))
    (call_indirect (param i32 i64 i32) (result i64)
      (local.get $file) (local.get $offset) (local.get $whence) (i32.load offset=28 (global.get $base)))
    (i32.store offset=16 (local.get $file) (local.get $flags)))

  (func $write_output (param $stdio i32) (param $buffer i32) (param $length i32) (param i32 i32 i32) (result i32)
    (local $result i32)
    ;; For stdin, the getter reports the error.
    (if (i32.load (local.get $stdio))
      (then
        (local.set $result (call $host_write_output
          (i32.eq (i32.load (local.get $stdio)) (i32.const 2)) (local.get $buffer) (local.get $length)))
        (if (i32.ge_s (local.get $result) (i32.const 0)) (then (return (local.get $result))))))
    (call $use_stream (i32.const 40) (local.get $stdio) (local.get $buffer) (local.get $length)))

  ;; Without this, `poll` would need the getters. Files and stdio are always ready.
  (func $register_poll (param i32) (param $state i32) (param $events i32) (result i32)
    (call $set_poll_ready (local.get $state) (local.get $events))
    (i32.const 0))

  ;; Moves the getter at `slot` of a vtable to `getter_offset`, and sets the slot's `recvfrom` or `sendto` to the element
  ;; at `element_index`. A vtable with another layout fails the build.
  (func $replace_getter (param $slot i32) (param $getter_offset i32) (param $element_index i32)
    (if (i32.or (i32.eqz (i32.load (local.get $slot))) (i32.load offset=64 (local.get $slot))) (then (unreachable)))
    (i32.store (i32.add (global.get $base) (local.get $getter_offset)) (i32.load (local.get $slot)))
    (i32.store (local.get $slot) (i32.const 0))
    (i32.store offset=64 (local.get $slot) (i32.add (global.get $table_base) (local.get $element_index))))

  (func (export "PyInit__perdure_direct_io") (result i32)
    (local $file_vtable i32) (local $stdio_vtable i32) (local $definition i32)
    ;; Descriptor 3 is a preopened directory, which has the vtable of files.
    (local.set $file_vtable (i32.load offset=4 (call $get_table_entry (i32.const 3))))
    (local.set $stdio_vtable (i32.load offset=4 (call $get_table_entry (i32.const 1))))
    (call $replace_getter (i32.add (local.get $file_vtable) (i32.const 4)) (i32.const 32) (i32.const 0))
    (call $replace_getter (i32.add (local.get $file_vtable) (i32.const 8)) (i32.const 36) (i32.const 1))
    (call $replace_getter (i32.add (local.get $stdio_vtable) (i32.const 8)) (i32.const 40) (i32.const 2))
    (i32.store offset=44 (global.get $base) (i32.load offset=28 (local.get $file_vtable)))
    (i32.store offset=28 (global.get $base) (i32.load offset=24 (local.get $file_vtable)))
    (i32.store offset=24 (local.get $file_vtable) (i32.add (global.get $table_base) (i32.const 4)))
    (i32.store offset=88 (local.get $file_vtable) (i32.add (global.get $table_base) (i32.const 3)))
    (i32.store offset=88 (local.get $stdio_vtable) (i32.add (global.get $table_base) (i32.const 3)))

    (local.set $definition (i32.add (global.get $base) (i32.const 80)))
    (memory.fill (local.get $definition) (i32.const 0) (i32.const 80))
    ;; m_name, and an m_size of -1.
    (i32.store offset=20 (local.get $definition) (global.get $base))
    (i32.store offset=28 (local.get $definition) (i32.const -1))
    ;; 1013 is PYTHON_API_VERSION.
    (call $create_module (local.get $definition) (i32.const 1013))))
