"""The methods by name."""

from collections.abc import Callable
from typing import Any

from prs_spark.errors import require
from prs_spark.methods import (
    auto,
    ct,
    lassosum,
    ldpred2_auto,
    ldpred2_grid,
    maxct,
    plr,
    prs_cs,
    prs_csx,
    ridge,
    ridge_multi,
    sbayesrc,
    sct,
)
from prs_spark.methods.core.method import FitMethod

_MODULES = (
    auto,
    sbayesrc,
    ridge,
    lassosum,
    ct,
    maxct,
    sct,
    ldpred2_grid,
    ldpred2_auto,
    prs_cs,
    ridge_multi,
    prs_csx,
    plr,
)

METHODS: dict[str, FitMethod[Any]] = {module.METHOD.name: module.METHOD for module in _MODULES}


def get_method(name: str) -> FitMethod[Any]:
    require(name in METHODS, f"--method {name} is unknown. Choose from: {', '.join(METHODS)}.")
    return METHODS[name]


def format_method_names(predicate: Callable[[FitMethod[Any]], object]) -> str:
    """Return the names of the methods that satisfy `predicate`, as `a, b or c`, for a message."""
    *leading_names, last_name = (name for name, method in METHODS.items() if predicate(method))
    return f"{', '.join(leading_names)} or {last_name}" if leading_names else last_name
