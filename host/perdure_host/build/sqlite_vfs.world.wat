;; The WIT world that `sqlite_vfs.wat` imports, in the encoding of `direct_io.world.wat`. It must agree with
;; `wit/files.wit`.
(component
  (@custom "wit-component-encoding" "\04\00")
  (type $package (component
    (export "perdure:build/sqlite-library" (component
      (import "perdure:agent/sqlite-files@1.0.0" (instance
        (export "describe-database" (func
          (param "path" string) (param "address" u32) (param "length" u32) (result bool)))))))))
  (export "sqlite-library" (type $package)))
