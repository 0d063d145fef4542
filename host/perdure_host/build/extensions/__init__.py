"""Links native extension modules into a guest, from the Emscripten wheels that their makers publish (PEP 783).

A plan only names the distributions. The build downloads their wheels and converts the modules, so a cached build needs
no network. A distribution's Python files always come from the installed copy.
"""

#: The canonical names of the distributions that are tested in a guest. Emscripten and wasi-libc agree on only a part
#: of the C ABI, so any other module could link and then give wrong results.
LINKED_DISTRIBUTIONS = frozenset({"jiter", "msgspec", "pydantic-core", "rpds-py", "xxhash"})
#: The file name suffix of the modules that componentize-py links.
EXTENSION_SUFFIX = ".cpython-314-wasm32-wasi.so"
