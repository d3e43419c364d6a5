"""Numba kernels on NumPy arrays. All are single-threaded, because the executor runs tasks in parallel."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

# These flags let sums be reordered so that they vectorise, but preserve NaN and infinity.
_NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
}


class _KernelCache(FunctionCache):
    """numba's disk cache, without the 0.35 s in which it imports its compiler's registries and SciPy.

    Cached machine code needs only numba's runtime. On a cache miss the compiler loads the registries itself.
    A kernel that uses `numba.np.arraymath` (`sum`, `any`, `searchsorted`) still imports SciPy when it loads.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel[F: Callable[..., Any]](function: F, **changes: Any) -> F:
    """Decorate `function` to compile on its first call, with a disk cache if a directory is writable.

    `changes` override entries of `_NUMBA_OPTIONS`.
    """
    dispatcher = numba.njit(**_NUMBA_OPTIONS | changes)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def kernel_without_fastmath[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function` as `kernel` does, but preserve the order of floating-point operations.

    Use it for sums that are unrolled by hand, which reassociation would merge into one dependency chain.
    """
    return kernel(function, fastmath=False)
