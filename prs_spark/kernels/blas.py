"""BLAS and LAPACK routines that release the GIL, which SciPy's Python wrappers hold.

They are called through the function pointers that SciPy exports for Cython. All matrices are in Fortran
order.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from typing import Any

import numpy as np
import scipy
from numba.extending import get_cython_function_address

_ROUTINE_PREFIX_BY_DTYPE = {np.dtype(np.float32): "s", np.dtype(np.float64): "d"}


def _load_shared_library() -> None:
    """Load SciPy's BLAS without importing `scipy.linalg`, which takes 0.1 s and many commands never need.

    This must precede the tasks, since `threadpool_limits` only limits the libraries that are already loaded.
    """
    spec = PathFinder.find_spec("cython_blas", [os.path.join(scipy.__path__[0], "linalg")])
    assert spec and spec.origin
    ctypes.CDLL(spec.origin)


_load_shared_library()


@cache
def _load_routine(library: str, name: str, argument_count: int) -> Callable[..., None]:
    """Return a ctypes function for the routine `name` of `library`, which is "blas" or "lapack"."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)(address)


def _call_routine(
    library: str, name: str, dtype: np.dtype, *arguments: bytes | int | float | np.ndarray
) -> None:
    """Call the float32 or float64 version of the routine `name`, according to `dtype`.

    Every argument is passed by reference: bytes as a character flag, an int as int32, and a float as `dtype`.
    """
    dtype_by_python_type: dict[type, Any] = {bytes: "S1", int: np.int32, float: dtype}
    arrays = [
        value if isinstance(value, np.ndarray) else np.array(value, dtype_by_python_type[type(value)])
        for value in arguments
    ]
    assert all(array.flags.f_contiguous and (array.ndim < 2 or array.dtype == dtype) for array in arrays)
    _load_routine(library, _ROUTINE_PREFIX_BY_DTYPE[dtype] + name, len(arrays))(
        *(array.ctypes.data for array in arrays)
    )


def add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add `left @ right.T` to `out`, in place."""
    left, right = np.asfortranarray(left, out.dtype), np.asfortranarray(right, out.dtype)
    (row_count, inner_count), column_count = left.shape, len(right)
    assert out.shape == (row_count, column_count) and right.shape[1] == inner_count
    _call_routine(
        *("blas", "gemm", out.dtype, b"N", b"T", row_count, column_count, inner_count),
        *(1.0, left, row_count, right, column_count, 1.0, out, row_count),
    )


def add_cross_products(matrix: np.ndarray, out: np.ndarray) -> None:
    """Add the upper triangle of `matrix.T @ matrix` to `out`, in place."""
    matrix = np.asfortranarray(matrix, out.dtype)
    row_count, column_count = matrix.shape
    assert out.shape == (column_count, column_count)
    _call_routine(
        *("blas", "syrk", out.dtype, b"U", b"T", column_count, row_count),
        *(1.0, matrix, max(row_count, 1), 1.0, out, column_count),
    )


def factorise_cholesky(matrix: np.ndarray, lower: bool = False) -> bool:
    """Overwrite one triangle of `matrix` with its Cholesky factor. Return whether it is positive definite."""
    status = np.zeros((), np.int32)
    size = len(matrix)
    _call_routine(
        "lapack", "potrf", matrix.dtype, b"L" if lower else b"U", size, matrix, max(size, 1), status
    )
    return bool(status == 0)
