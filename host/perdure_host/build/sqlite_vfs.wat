;; The extension module `_perdure_sqlite`. Its `patch_vfs` changes SQLite's VFS so that a transaction makes few host
;; calls, and so that connections can share a database. Otherwise SQLite would create a directory as its lock.
;;
;; - Locks are kept in the guest's memory, since only this instance can access the agent's files.
;; - Nothing is synced, since the oplog makes files durable, and a write is never torn or reordered.
;; - One call of `describe-database` answers the three checks with which each transaction begins.
;;
;; These are the offsets in the public structures of `sqlite3.h`:
;;
;;   sqlite3_vfs          0 iVersion, 4 szOsFile, 12 pNext, 16 zName, 20 pAppData, 24 xOpen, 32 xAccess
;;   sqlite3_file         0 pMethods
;;   sqlite3_io_methods   4 xClose, 8 xRead, 12 xWrite, 16 xTruncate, 20 xSync, 24 xFileSize, 28 xLock, 32 xUnlock,
;;                        36 xCheckReservedLock, 40 xFileControl, 48 xDeviceCharacteristics
;;
;; Each file is followed by its lock state: 0 the next state that holds a lock, 4 the level, 8 the path, 16 the inode.
;; The levels are 0 none, 1 shared, 2 reserved, 3 pending and 4 exclusive.
(module
  (@dylink.0 (mem-info (memory 65816 3) (table 13 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__indirect_function_table" (table 0 funcref))
  (import "env" "__memory_base" (global $base i32))
  (import "env" "__table_base" (global $table_base i32))
  (import "env" "strlen" (func $get_string_length (param i32) (result i32)))
  (import "env" "strcmp" (func $compare_strings (param i32 i32) (result i32)))
  (import "env" "Py_GetConstant" (func $get_constant (param i32) (result i32)))
  (import "env" "PyModule_Create2" (func $create_module (param i32 i32) (result i32)))
  (import "perdure:agent/sqlite-files@1.0.0" "describe-database"
    (func $host_describe_database (param i32 i32 i32 i32) (result i32)))

  ;; Three names, each in 16 bytes. At 48 is the result of `describe-database`: the inode, at 56 the size, and at 64 the
  ;; version bytes. At 80 are the methods of files, at 160 two PyMethodDef, at 192 a PyModuleDef, and at 272 a journal's
  ;; record, with a page of up to 64 KiB.
  (data (global.get $base) "_perdure_sqlite\00" "unix-none\00      " "patch_vfs\00")
  (elem (global.get $table_base) func $open_file $check_access $close_file $read_file $write_file $sync_file
    $get_file_size $lock_file $unlock_file $check_reserved_lock $get_device_characteristics $patch_vfs $control_file)

  ;; SQLite's own xOpen, xAccess, `sqlite3_io_methods` and szOsFile.
  (global $base_open (mut i32) (i32.const 0))
  (global $base_access (mut i32) (i32.const 0))
  (global $base_methods (mut i32) (i32.const 0))
  (global $base_file_size (mut i32) (i32.const 0))
  ;; The first lock state with a level above 0.
  (global $first_holder (mut i32) (i32.const 0))
  ;; The file whose description is current: from its shared lock until its xFileSize. In between, SQLite only calls
  ;; xAccess for the journal and reads the version bytes.
  (global $described_file (mut i32) (i32.const 0))
  ;; How many bytes of a journal's record have yet to be written.
  (global $record_length (mut i32) (i32.const 0))

  (func $get_lock_state (param $file i32) (result i32) (i32.add (local.get $file) (global.get $base_file_size)))

  ;; Returns whether the description of the database at `path` can be used.
  (func $describe_database (param $path i32) (result i32)
    (call $host_describe_database
      (local.get $path) (call $get_string_length (local.get $path))
      (i32.add (global.get $base) (i32.const 48)) (i32.const 32)))

  ;; Returns whether the latest description is of another file than that of `state`.
  (func $has_moved (param $state i32) (result i32)
    (i64.ne (i64.load offset=48 (global.get $base)) (i64.load offset=16 (local.get $state))))

  (func $set_method (param $offset i32) (param $element_index i32)
    (i32.store offset=80
      (i32.add (global.get $base) (local.get $offset)) (i32.add (global.get $table_base) (local.get $element_index))))

  (func $install_methods (param $file i32)
    (global.set $base_methods (i32.load (local.get $file)))
    (i32.store (local.get $file) (i32.add (global.get $base) (i32.const 80)))
    (memory.copy (i32.load (local.get $file)) (global.get $base_methods) (i32.const 76))
    (call $set_method (i32.const 4) (i32.const 2))
    (call $set_method (i32.const 8) (i32.const 3))
    (call $set_method (i32.const 12) (i32.const 4))
    (call $set_method (i32.const 20) (i32.const 5))
    (call $set_method (i32.const 24) (i32.const 6))
    (call $set_method (i32.const 28) (i32.const 7))
    (call $set_method (i32.const 32) (i32.const 8))
    (call $set_method (i32.const 36) (i32.const 9))
    (call $set_method (i32.const 40) (i32.const 12))
    (call $set_method (i32.const 48) (i32.const 10)))

  ;; In `flags`, 0x100 is SQLITE_OPEN_MAIN_DB, 0x800 SQLITE_OPEN_MAIN_JOURNAL and 0x1000 SQLITE_OPEN_TEMP_JOURNAL.
  (func $open_file
    (param $vfs i32) (param $path i32) (param $file i32) (param $flags i32) (param $output_flags i32) (result i32)
    (local $result i32) (local $state i32)
    ;; For a main journal, SQLite would read the database's permissions, which WASI lacks.
    (local.set $result (call_indirect (param i32 i32 i32 i32 i32) (result i32)
      (local.get $vfs) (local.get $path) (local.get $file)
      (select
        (i32.xor (local.get $flags) (i32.const 0x1800)) (local.get $flags)
        (i32.and (local.get $flags) (i32.const 0x800)))
      (local.get $output_flags) (global.get $base_open)))
    (if (i32.or (local.get $result) (i32.eqz (i32.and (local.get $flags) (i32.const 0x900))))
      (then (return (local.get $result))))
    (call $install_methods (local.get $file))
    (memory.fill (local.tee $state (call $get_lock_state (local.get $file))) (i32.const 0) (i32.const 24))
    (if (i32.and (local.get $flags) (i32.const 0x100))
      (then
        (drop (call $describe_database (local.get $path)))
        (i32.store offset=8 (local.get $state) (local.get $path))
        (i64.store offset=16 (local.get $state) (i64.load offset=48 (global.get $base)))))
    (i32.const 0))

  (func $close_file (param $file i32) (result i32)
    (drop (call $unlock_file (local.get $file) (i32.const 0)))
    (call_indirect (param i32) (result i32) (local.get $file) (i32.load offset=4 (global.get $base_methods))))

  ;; A database's journal is found by its path, so a file that has replaced it shares its locks.
  (func $is_same_database (param $state i32) (param $other i32) (result i32)
    (i32.or
      (i64.eq (i64.load offset=16 (local.get $state)) (i64.load offset=16 (local.get $other)))
      (i32.eqz (call $compare_strings (i32.load offset=8 (local.get $state)) (i32.load offset=8 (local.get $other))))))

  ;; Returns the highest level at which another connection has locked the database of `state`.
  (func $get_other_level (param $state i32) (result i32) (local $holder i32) (local $level i32)
    (local.set $holder (global.get $first_holder))
    (loop $next
      (if (local.get $holder)
        (then
          (if
            (i32.and
              (i32.and
                (i32.ne (local.get $holder) (local.get $state))
                (call $is_same_database (local.get $holder) (local.get $state)))
              (i32.gt_u (i32.load offset=4 (local.get $holder)) (local.get $level)))
            (then (local.set $level (i32.load offset=4 (local.get $holder)))))
          (local.set $holder (i32.load (local.get $holder)))
          (br $next))))
    (local.get $level))

  (func $lock_file (param $file i32) (param $level i32) (result i32) (local $state i32) (local $other_level i32)
    (local.set $state (call $get_lock_state (local.get $file)))
    (if (i32.le_u (local.get $level) (i32.load offset=4 (local.get $state))) (then (return (i32.const 0))))
    ;; Two locks conflict if the sum of their levels is at least 4.
    (if (local.tee $other_level (call $get_other_level (local.get $state)))
      (then
        (if (i32.ge_u (i32.add (local.get $level) (local.get $other_level)) (i32.const 4))
          (then
            ;; A writer that waits for readers keeps new ones out. 5 is SQLITE_BUSY.
            (if (i32.eq (i32.load offset=4 (local.get $state)) (i32.const 2))
              (then (i32.store offset=4 (local.get $state) (i32.const 3))))
            (return (i32.const 5))))))
    (if (i32.eqz (i32.load offset=4 (local.get $state)))
      (then
        (i32.store (local.get $state) (global.get $first_holder))
        (global.set $first_holder (local.get $state))
        (global.set $described_file
          (select (local.get $file) (i32.const 0)
            (i32.and
              (call $describe_database (i32.load offset=8 (local.get $state)))
              (i32.eqz (call $has_moved (local.get $state))))))))
    (i32.store offset=4 (local.get $state) (local.get $level))
    (i32.const 0))

  (func $unlock_file (param $file i32) (param $level i32) (result i32) (local $state i32)
    (global.set $described_file (i32.const 0))
    (local.set $state (call $get_lock_state (local.get $file)))
    (if (i32.lt_u (local.get $level) (i32.load offset=4 (local.get $state)))
      (then
        (i32.store offset=4 (local.get $state) (local.get $level))
        (if (i32.eqz (local.get $level)) (then (call $remove_holder (local.get $state))))))
    (i32.const 0))

  (func $remove_holder (param $state i32) (local $previous i32)
    (if (i32.eq (local.tee $previous (global.get $first_holder)) (local.get $state))
      (then (return (global.set $first_holder (i32.load (local.get $state))))))
    (loop $next
      (if (i32.ne (i32.load (local.get $previous)) (local.get $state))
        (then (local.set $previous (i32.load (local.get $previous))) (br $next))))
    (i32.store (local.get $previous) (i32.load (local.get $state))))

  (func $check_reserved_lock (param $file i32) (param $output i32) (result i32)
    (i32.store (local.get $output)
      (i32.ge_u (call $get_other_level (call $get_lock_state (local.get $file))) (i32.const 2)))
    (i32.const 0))

  ;; Answers SQLITE_FCNTL_HAS_MOVED, which is 20. SQLite does not write to a database that was deleted or renamed.
  (func $control_file (param $file i32) (param $operation i32) (param $output i32) (result i32) (local $state i32)
    (if (i32.eq (local.get $operation) (i32.const 20))
      (then
        (drop (call $describe_database (i32.load offset=8 (local.tee $state (call $get_lock_state (local.get $file))))))
        (i32.store (local.get $output) (call $has_moved (local.get $state)))
        (return (i32.const 0))))
    (call_indirect (param i32 i32 i32) (result i32)
      (local.get $file) (local.get $operation) (local.get $output) (i32.load offset=40 (global.get $base_methods))))

  (func $check_access (param $vfs i32) (param $path i32) (param $flags i32) (param $output i32) (result i32)
    (if (global.get $described_file) (then (i32.store (local.get $output) (i32.const 0)) (return (i32.const 0))))
    (call_indirect (param i32 i32 i32 i32) (result i32)
      (local.get $vfs) (local.get $path) (local.get $flags) (local.get $output) (global.get $base_access)))

  (func $read_file (param $file i32) (param $buffer i32) (param $length i32) (param $offset i64) (result i32)
    (if
      (i32.and
        (i32.eq (local.get $file) (global.get $described_file))
        (i32.and (i32.eq (local.get $length) (i32.const 16)) (i64.eq (local.get $offset) (i64.const 24))))
      (then
        (memory.copy (local.get $buffer) (i32.add (global.get $base) (i32.const 64)) (i32.const 16))
        (return (i32.const 0))))
    (call_indirect (param i32 i32 i32 i64) (result i32)
      (local.get $file) (local.get $buffer) (local.get $length) (local.get $offset)
      (i32.load offset=8 (global.get $base_methods))))

  (func $get_file_size (param $file i32) (param $output i32) (result i32)
    (if (i32.eq (local.get $file) (global.get $described_file))
      (then
        (global.set $described_file (i32.const 0))
        (i64.store (local.get $output) (i64.load offset=56 (global.get $base)))
        (return (i32.const 0))))
    (call_indirect (param i32 i32) (result i32)
      (local.get $file) (local.get $output) (i32.load offset=24 (global.get $base_methods))))

  (func $write_through (param $file i32) (param $buffer i32) (param $length i32) (param $offset i64) (result i32)
    (call_indirect (param i32 i32 i32 i64) (result i32)
      (local.get $file) (local.get $buffer) (local.get $length) (local.get $offset)
      (i32.load offset=12 (global.get $base_methods))))

  (func $write_file (param $file i32) (param $buffer i32) (param $length i32) (param $offset i64) (result i32)
    (local $record i32) (local $previous_length i32)
    ;; SQLite ends a transaction in a journal that it keeps by zeroing the first 28 bytes. This truncates it instead.
    ;; Only a random number would tell the remaining records from those of a later transaction, and each instance of a
    ;; revision draws the same numbers.
    (if (i32.and (i32.eq (local.get $length) (i32.const 28)) (i64.eqz (local.get $offset)))
      (then
        (return (call_indirect (param i32 i64) (result i32)
          (local.get $file) (i64.const 0) (i32.load offset=16 (global.get $base_methods))))))
    ;; A journal's record is three consecutive writes: 4 bytes, a page and 4 bytes. They are joined. No other write has
    ;; 4 bytes, except in the name of a super-journal, which ends with one of 8.
    (local.set $previous_length (global.get $record_length))
    (if (i32.and (i32.eqz (local.get $previous_length)) (i32.ne (local.get $length) (i32.const 4)))
      (then
        (return (call $write_through (local.get $file) (local.get $buffer) (local.get $length) (local.get $offset)))))
    (local.set $record (i32.add (global.get $base) (i32.const 272)))
    (memory.copy (i32.add (local.get $record) (local.get $previous_length)) (local.get $buffer) (local.get $length))
    (global.set $record_length (i32.add (local.get $previous_length) (local.get $length)))
    (if (i32.or (i32.eqz (local.get $previous_length)) (i32.ge_u (local.get $length) (i32.const 512)))
      (then (return (i32.const 0))))
    (local.set $length (global.get $record_length))
    (global.set $record_length (i32.const 0))
    (call $write_through
      (local.get $file) (local.get $record) (local.get $length)
      (i64.sub (local.get $offset) (i64.extend_i32_u (local.get $previous_length)))))

  (func $sync_file (param i32 i32) (result i32) (i32.const 0))

  ;; Adds SQLITE_IOCAP_SAFE_APPEND and SQLITE_IOCAP_SEQUENTIAL.
  (func $get_device_characteristics (param $file i32) (result i32)
    (i32.or
      (call_indirect (param i32) (result i32) (local.get $file) (i32.load offset=48 (global.get $base_methods)))
      (i32.const 0x600)))

  ;; Changes the VFS of `connection` in place, since the app's modules may have opened connections that attach a file
  ;; later. The interpreter exports no function of SQLite. In componentize-py 0.25.1, a `sqlite3.Connection` has its
  ;; `sqlite3` pointer at 8, and that begins with the VFS. Another layout fails the build.
  (func $patch_vfs (param i32) (param $connection i32) (result i32) (local $vfs i32) (local $lockless_vfs i32)
    (local.set $lockless_vfs (local.tee $vfs (i32.load (i32.load offset=8 (local.get $connection)))))
    (if (i32.ne (i32.load (local.get $vfs)) (i32.const 3)) (then (unreachable)))
    (loop $next
      (if
        (call $compare_strings
          (i32.load offset=16 (local.get $lockless_vfs)) (i32.add (global.get $base) (i32.const 16)))
        (then (local.set $lockless_vfs (i32.load offset=12 (local.get $lockless_vfs))) (br $next))))
    (i32.store offset=20 (local.get $vfs) (i32.load offset=20 (local.get $lockless_vfs)))
    (global.set $base_file_size (i32.load offset=4 (local.get $vfs)))
    (global.set $base_open (i32.load offset=24 (local.get $vfs)))
    (global.set $base_access (i32.load offset=32 (local.get $vfs)))
    (i32.store offset=4 (local.get $vfs) (i32.add (global.get $base_file_size) (i32.const 24)))
    (i32.store offset=24 (local.get $vfs) (global.get $table_base))
    (i32.store offset=32 (local.get $vfs) (i32.add (global.get $table_base) (i32.const 1)))
    ;; 0 is Py_CONSTANT_NONE.
    (call $get_constant (i32.const 0)))

  (func (export "PyInit__perdure_sqlite") (result i32) (local $method i32) (local $definition i32)
    (local.set $method (i32.add (global.get $base) (i32.const 160)))
    (local.set $definition (i32.add (global.get $base) (i32.const 192)))
    (memory.fill (local.get $method) (i32.const 0) (i32.const 112))
    ;; ml_name, ml_meth, and the flag METH_O.
    (i32.store (local.get $method) (i32.add (global.get $base) (i32.const 32)))
    (i32.store offset=4 (local.get $method) (i32.add (global.get $table_base) (i32.const 11)))
    (i32.store offset=8 (local.get $method) (i32.const 8))
    ;; m_name, an m_size of -1, and m_methods.
    (i32.store offset=20 (local.get $definition) (global.get $base))
    (i32.store offset=28 (local.get $definition) (i32.const -1))
    (i32.store offset=32 (local.get $definition) (local.get $method))
    ;; 1013 is PYTHON_API_VERSION.
    (call $create_module (local.get $definition) (i32.const 1013))))
