"""Interpreter settings that shorten the startup and exit of a command-line process on the local executor."""

import atexit
import gc
import sys
from importlib.abc import MetaPathFinder

import pyarrow as pa

# Imports allocate about a million objects and free few. The default threshold collects every 2,000.
_GC_THRESHOLD = 50_000


class _PandasBlocker(MetaPathFinder):
    """An import hook that makes pandas appear to be uninstalled."""

    def find_spec(self, fullname: str, *_: object) -> None:  # type: ignore[override]
        if fullname == "pandas":
            raise ModuleNotFoundError(name=fullname)


def configure_process() -> None:
    """Tune garbage collection, and keep pyarrow from importing pandas.

    These settings affect the entire interpreter, so no function of the Python API calls this.
    """
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # which skips the collections at exit
    # pyarrow imports pandas, once, to see whether a value is a Series. No command-line argument is.
    blocker = _PandasBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(blocker)
