"""Keeps Python's garbage collector from walking the libraries, which took over a third of a short command's time."""

import atexit
import gc
import sys

import wrapt

# Once either is in, nearly everything that the process will import is.
HEAVY_MODULES = ("w2t_hf.pipelines", "timm")


def spare_libraries_from_collection() -> None:
    """For the start of a process that is ours. Objects made after the imports are collected as usual."""
    if "torch" in sys.modules:
        return
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 1000)

    def settle(_: object) -> None:
        gc.freeze()
        gc.set_threshold(*usual)

    for name in HEAVY_MODULES:
        wrapt.register_post_import_hook(settle, name)
    atexit.register(gc.freeze)
