;; The functions that Emscripten side modules import and that wasi-libc lacks or has with another ABI.
;; `conversion.py` renames an import NAME to "emscripten:NAME" if this module exports that.
(module
  (@dylink.0 (mem-info (memory 0 0)))
  (import "env" "memory" (memory 0))
  (import "env" "clock_gettime" (func $clock_gettime (param i32 i32) (result i32)))
  (import "GOT.mem" "_CLOCK_REALTIME" (global $realtime (mut i32)))
  (import "GOT.mem" "_CLOCK_MONOTONIC" (global $monotonic (mut i32)))

  ;; clockid_t is an integer in Emscripten, where 0 is CLOCK_REALTIME, and a pointer in wasi-libc.
  (func (export "emscripten:clock_gettime") (param $clock i32) (param $time i32) (result i32)
    (call $clock_gettime (select (global.get $monotonic) (global.get $realtime) (local.get $clock)) (local.get $time)))
  (func (export "emscripten:pthread_condattr_setclock") (param i32 i32) (result i32) (i32.const 0))

  ;; The linked modules use entropy only to seed hash tables. They read it on first use, which replay may skip, so it
  ;; must not come from the host. These bytes derive from the seed of `hash(str)`, which the build writes over the ten
  ;; zeros. The generator is Knuth's 64-bit linear congruential one.
  (func (export "emscripten:getentropy") (param $address i32) (param $length i32) (result i32) (local $state i64)
    (local.set $state (i64.const 0000000000))
    (loop $next_byte
      (if (local.get $length) (then
        (local.set $length (i32.sub (local.get $length) (i32.const 1)))
        (local.set $state
          (i64.add (i64.mul (local.get $state) (i64.const 6364136223846793005)) (i64.const 1442695040888963407)))
        (i64.store8 (i32.add (local.get $address) (local.get $length)) (i64.shr_u (local.get $state) (i64.const 56)))
        (br $next_byte))))
    (i32.const 0))

  ;; Nothing unwinds, so a Rust panic traps.
  (func (export "emscripten:_Unwind_RaiseException") (param i32) (result i32) unreachable)
  (func (export "emscripten:_Unwind_DeleteException") (param i32) unreachable)

  ;; The compiler's 128-bit builtins. An operand is a low and a high half, and the result is stored at $result.
  (func $multiply_high (param $a i64) (param $b i64) (result i64)
    (local $a_low i64) (local $a_high i64) (local $b_low i64) (local $b_high i64) (local $middle i64)
    (local.set $a_low (i64.and (local.get $a) (i64.const 0xffffffff)))
    (local.set $a_high (i64.shr_u (local.get $a) (i64.const 32)))
    (local.set $b_low (i64.and (local.get $b) (i64.const 0xffffffff)))
    (local.set $b_high (i64.shr_u (local.get $b) (i64.const 32)))
    (local.set $middle (i64.add
      (i64.mul (local.get $a_high) (local.get $b_low))
      (i64.shr_u (i64.mul (local.get $a_low) (local.get $b_low)) (i64.const 32))))
    (i64.add
      (i64.add (i64.mul (local.get $a_high) (local.get $b_high)) (i64.shr_u (local.get $middle) (i64.const 32)))
      (i64.shr_u
        (i64.add (i64.mul (local.get $a_low) (local.get $b_high)) (i64.and (local.get $middle) (i64.const 0xffffffff)))
        (i64.const 32))))

  (func (export "emscripten:__multi3")
    (param $result i32) (param $a_low i64) (param $a_high i64) (param $b_low i64) (param $b_high i64)
    (i64.store (local.get $result) (i64.mul (local.get $a_low) (local.get $b_low)))
    (i64.store offset=8 (local.get $result) (i64.add
      (call $multiply_high (local.get $a_low) (local.get $b_low))
      (i64.add (i64.mul (local.get $a_low) (local.get $b_high)) (i64.mul (local.get $a_high) (local.get $b_low))))))

  ;; WebAssembly takes a shift count modulo 64.
  (func (export "emscripten:__lshrti3") (param $result i32) (param $low i64) (param $high i64) (param $count i32)
    (local $shift i64) (local $shifted_high i64)
    (local.set $shift (i64.extend_i32_u (local.get $count)))
    (local.set $shifted_high (i64.shr_u (local.get $high) (local.get $shift)))
    (i64.store (local.get $result) (select
      (local.get $shifted_high)
      (i64.or
        (i64.shr_u (local.get $low) (local.get $shift))
        (i64.shl (i64.shl (local.get $high) (i64.const 1)) (i64.sub (i64.const 63) (local.get $shift))))
      (i32.and (local.get $count) (i32.const 64))))
    (i64.store offset=8 (local.get $result)
      (select (i64.const 0) (local.get $shifted_high) (i32.and (local.get $count) (i32.const 64))))))
