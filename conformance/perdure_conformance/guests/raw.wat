;; An agent written straight against the WIT, with no SDK to keep it in line.
;;
;; `Raw(name)` tries a POST, a GET and a custom write: in its method `act`, in `save` and in `load`. Each
;; time it notes, as a JSON array, which of the three were refused. `act` returns the note, `save` has it
;; as the payload, and the method `loaded` returns the loader's. Requests go to the configuration's `url`.
(component
  (import "perdure:agent/transfer@1.0.0" (instance $transfer
    (export "send" (func (param "chunk" string)))))
  (import "perdure:agent/context@1.0.0" (instance $context
    (export "config" (func (param "name" string) (result (option string))))))
  (import "perdure:agent/calls@1.0.0" (instance $calls
    (type $cases (variant (case "finished" u64) (case "deadline") (case "query" (tuple string string))))
    (export "wake" (type $wake (eq $cases)))
    (export "wait" (func (param "calls" (list u64)) (param "deadline" (option u64)) (result $wake)))))
  (import "perdure:agent/http@1.0.0" (instance $http
    (type $fields (record
      (field "method" string) (field "url" string)
      (field "headers" (list (tuple string string))) (field "timeout" (option f64)) (field "retry" (list string))
      (field "silence" (option f64))))
    (export "request" (type $request (eq $fields)))
    (export "start" (func (param "request" $request) (result (result u64 (error string)))))))
  (import "perdure:agent/operations@1.0.0" (instance $operations
    (type $cases (enum "read-local" "read-remote" "write-local" "write-remote"))
    (export "effect" (type $effect (eq $cases)))
    (export "begin" (func
      (param "name" string) (param "effect" $effect) (param "request" string) (param "private" string)
      (result (result (option string) (error string)))))
    (export "end" (func (param "outcome" string) (result (result (error string)))))))

  ;; Memory is never freed. A case makes only a few calls.
  (core module $heap
    (memory (export "memory") 1)
    (global $free (mut i32) (i32.const 1024))
    (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
      global.get $free
      (global.set $free
        (i32.and (i32.add (i32.add (global.get $free) (local.get $size)) (i32.const 7)) (i32.const -8)))))
  (core instance $heap (instantiate $heap))
  (alias core export $heap "memory" (core memory $memory))
  (alias core export $heap "realloc" (core func $realloc))

  (core func $send (canon lower (func $transfer "send") (memory $memory)))
  (core func $config (canon lower (func $context "config") (memory $memory) (realloc $realloc)))
  (core func $wait (canon lower (func $calls "wait") (memory $memory) (realloc $realloc)))
  (core func $start (canon lower (func $http "start") (memory $memory) (realloc $realloc)))
  (core func $begin (canon lower (func $operations "begin") (memory $memory) (realloc $realloc)))
  (core func $end (canon lower (func $operations "end") (memory $memory) (realloc $realloc)))

  (core module $agent
    (import "heap" "memory" (memory 1))
    (import "host" "send" (func $send (param i32 i32)))
    (import "host" "config" (func $config (param i32 i32 i32)))
    (import "host" "wait" (func $wait (param i32 i32 i32 i64 i32)))
    (import "host" "start" (func $start (param i32 i32 i32 i32 i32 i32 i32 f64 i32 i32 i32 f64 i32)))
    (import "host" "begin" (func $begin (param i32 i32 i32 i32 i32 i32 i32 i32)))
    (import "host" "end" (func $end (param i32 i32 i32)))

    ;; The host's answers go to 0 and 32, and the guest's own to 64.
    (data (i32.const 100) "url")
    (data (i32.const 104) "POST")
    (data (i32.const 108) "GET")
    (data (i32.const 112) "charge")
    (data (i32.const 120) "null")
    (data (i32.const 128) "application/octet-stream")
    ;; The newest note, and the loader's.
    (data (i32.const 160) "[0,0,0]")
    (data (i32.const 168) "null   ")
    (data (i32.const 256)
      "{\"agents\": [{\"name\": \"Raw\", \"parameters\": [{\"name\": \"name\"}],"
      "\"methods\": [{\"name\": \"act\"}, {\"name\": \"loaded\"}],"
      "\"snapshot\": {\"kind\": \"every\", \"every\": 1}}]}")

    (func $find (param $at i32) (param $byte i32) (result i32)
      (loop $next
        (if (i32.ne (i32.load8_u (local.get $at)) (local.get $byte))
          (then (local.set $at (i32.add (local.get $at) (i32.const 1))) (br $next))))
      local.get $at)

    ;; Copies the case of the host's last answer to a note: 0 for ok, 1 for a refusal.
    (func $refused (param $digit i32) (result i32)
      (i32.store8 (local.get $digit) (i32.add (i32.const 48) (i32.load8_u (i32.const 0))))
      (i32.load8_u (i32.const 0)))

    (func $request (param $method i32) (param $size i32) (param $digit i32)
      (call $config (i32.const 100) (i32.const 3) (i32.const 32))
      (call $start
        (local.get $method) (local.get $size) (i32.load (i32.const 36)) (i32.load (i32.const 40))
        (i32.const 0) (i32.const 0) (i32.const 0) (f64.const 0) (i32.const 0) (i32.const 0)
        (i32.const 0) (f64.const 0) (i32.const 0))
      (if (i32.eqz (call $refused (local.get $digit)))
        (then (call $wait (i32.const 8) (i32.const 1) (i32.const 0) (i64.const 0) (i32.const 32)))))

    (func $try
      (call $request (i32.const 104) (i32.const 4) (i32.const 161))
      (call $request (i32.const 108) (i32.const 3) (i32.const 163))
      (call $begin
        (i32.const 112) (i32.const 6) (i32.const 3) (i32.const 120) (i32.const 4) (i32.const 0) (i32.const 0)
        (i32.const 0))
      (if (i32.eqz (i32.or (call $refused (i32.const 165)) (i32.load8_u (i32.const 4))))
        (then (call $end (i32.const 120) (i32.const 4) (i32.const 0)))))

    ;; The case `ok`, and a string. What follows is zero, which serves as an empty second string.
    (func $ok (param $text i32) (param $size i32) (result i32)
      (i32.store (i32.const 68) (local.get $text))
      (i32.store (i32.const 72) (local.get $size))
      i32.const 64)

    (func (export "describe") (result i32)
      (drop (call $ok (i32.const 256) (i32.sub (call $find (i32.const 256) (i32.const 0)) (i32.const 256))))
      i32.const 68)

    ;; Turns {"name": "a"} into ["a"] where it lies.
    (func (export "identify") (param i32 i32) (param $text i32) (param $size i32) (result i32)
      (local $end i32)
      (local.set $end (i32.add (local.get $text) (local.get $size)))
      (local.set $text (call $find (local.get $text) (i32.const 58)))
      (i32.store8 (local.get $text) (i32.const 91))
      (i32.store8 (i32.sub (local.get $end) (i32.const 1)) (i32.const 93))
      (call $ok (local.get $text) (i32.sub (local.get $end) (local.get $text))))

    (func (export "create") (param i32 i32 i32 i32) (result i32)
      i32.const 64)

    ;; The length of the name tells the methods apart.
    (func (export "invoke") (param i32) (param $size i32) (param i32 i32) (result i32)
      (if (result i32) (i32.eq (local.get $size) (i32.const 3))
        (then (call $try) (call $ok (i32.const 160) (i32.const 7)))
        (else (call $ok (i32.const 168) (i32.const 7)))))

    (func (export "save") (result i32)
      (call $try)
      (call $send (i32.const 160) (i32.const 7))
      (call $ok (i32.const 128) (i32.const 24)))

    (func (export "load") (param i32 i32 i32 i32 i32 i32 i32 i32) (result i32)
      (call $try)
      (memory.copy (i32.const 168) (i32.const 160) (i32.const 7))
      i32.const 64))

  (core instance $agent (instantiate $agent
    (with "heap" (instance $heap))
    (with "host" (instance
      (export "send" (func $send)) (export "config" (func $config)) (export "wait" (func $wait))
      (export "start" (func $start)) (export "begin" (func $begin)) (export "end" (func $end))))))

  (type $failure (record (field "kind" string) (field "message" string) (field "traceback" string)))
  (type $snapshot (record (field "mime-type" string) (field "runtime" string)))
  (func $describe (result string)
    (canon lift (core func $agent "describe") (memory $memory)))
  (func $identify (param "agent-type" string) (param "arguments" string) (result (result string (error string)))
    (canon lift (core func $agent "identify") (memory $memory) (realloc $realloc)))
  (func $create (param "agent-type" string) (param "identity" string) (result (result (error $failure)))
    (canon lift (core func $agent "create") (memory $memory) (realloc $realloc)))
  (func $invoke (param "method" string) (param "arguments" string) (result (result string (error $failure)))
    (canon lift (core func $agent "invoke") (memory $memory) (realloc $realloc)))
  (func $save (result (result $snapshot (error string)))
    (canon lift (core func $agent "save") (memory $memory)))
  (func $load (param "agent-type" string) (param "identity" string) (param "snapshot" $snapshot)
    (result (result (error string)))
    (canon lift (core func $agent "load") (memory $memory) (realloc $realloc)))
  (instance $guest
    (export "failure" (type $failure)) (export "snapshot" (type $snapshot))
    (export "describe" (func $describe)) (export "identify" (func $identify)) (export "create" (func $create))
    (export "invoke" (func $invoke)) (export "save" (func $save)) (export "load" (func $load)))
  (export "perdure:agent/guest@1.0.0" (instance $guest)))
