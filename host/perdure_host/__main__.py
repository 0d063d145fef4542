"""The entry point of the `perdure` command."""

import atexit
import gc

# Imports allocate many objects but no garbage, and collecting them would be a quarter of a short command's time.
_YOUNG_COLLECTION_THRESHOLD = 200_000


def run_program() -> None:
    gc.set_threshold(_YOUNG_COLLECTION_THRESHOLD)
    # The interpreter then exits without scanning its modules.
    atexit.register(gc.freeze)
    from .cli import main

    main()


if __name__ == "__main__":
    run_program()
