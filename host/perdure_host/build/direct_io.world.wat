;; The WIT world that `direct_io.wat` imports, in the encoding that the linker reads from a library's `component-type`
;; section. It must agree with `wit/files.wit`.
(component
  ;; Version 4, with UTF-8 strings.
  (@custom "wit-component-encoding" "\04\00")
  (type $package (component
    (export "perdure:build/direct-io-library" (component
      (import "wasi:filesystem/types@0.2.0" (instance $types (export "descriptor" (type (sub resource)))))
      (alias export $types "descriptor" (type $wasi_descriptor))
      (import "perdure:agent/direct-io@1.0.0" (instance
        (export "descriptor" (type $descriptor (eq $wasi_descriptor)))
        (export "attach-file" (func (param "file" (borrow $descriptor)) (param "file-id" u32)))
        (export "read-file" (func
          (param "file-id" u32) (param "offset" u64) (param "address" u32) (param "length" u32)
          (result s32)))
        (export "write-file" (func
          (param "file-id" u32) (param "offset" u64) (param "address" u32) (param "length" u32)
          (result s32)))
        (export "write-output" (func
          (param "is-stderr" bool) (param "address" u32) (param "length" u32) (result s32)))))))))
  (export "direct-io-library" (type $package)))
