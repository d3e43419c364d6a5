"""Polygenic scores for a whole biobank, on PySpark and Delta Lake.

Each command of `prs-spark` is a function here, which takes a Spark session or a `LocalExecutor`, and the
command's options.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prs_spark.api import *  # noqa: F403

_MODULES_BY_NAME = {  # of the public names that are not commands
    "Dataset": "prs_spark.datasets.base",
    "Evaluation": "prs_spark.datasets.evaluation",
    "InputError": "prs_spark.errors",
    "LocalExecutor": "prs_spark.runtime.local_executor",
    "get_session": "prs_spark.runtime.session",
    "r2max": "prs_spark.stats.accuracy",
}


def __getattr__(name: str) -> Any:
    """Import only the module of `name`, since every process imports this package and needs little of it."""
    if find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    command_modules = import_module("prs_spark.commands.registry").COMMAND_MODULES
    modules_by_name = _MODULES_BY_NAME | {
        command_name.replace("-", "_"): module for command_name, module in command_modules.items()
    }
    if name == "__all__":
        return sorted(modules_by_name)
    if name not in modules_by_name:
        raise AttributeError(f"module 'prs_spark' has no attribute {name!r}")
    return getattr(import_module(modules_by_name[name]), name)


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "plots"]
