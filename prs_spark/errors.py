"""Errors that the user can fix, and the translation of Spark and system errors into them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """An error in an input file, an option or the environment. The message names the cause and the fix."""


class SparkRequiredError(InputError):
    """The local executor received an input that only Spark can read."""


_CORRUPTION_MESSAGE = (
    "{} is corrupt: {}. Unless another run was modifying it concurrently, restore it from a backup, or "
    "delete and recreate it."
)


class CorruptDatasetError(InputError):
    """A dataset's stored data is missing, unreadable, or different from what was written."""

    def __init__(self, dataset_path: str, cause: str) -> None:
        super().__init__(dataset_path, cause)

    def __str__(self) -> str:
        return _CORRUPTION_MESSAGE.format(*self.args)


# Patterns of Spark, Delta and system errors, and the message templates that their groups are inserted into.
_MESSAGES_BY_ERROR_PATTERN = {
    r"prs_spark\.errors\.(?:Input|CorruptDataset)Error: (.*)": "{}",
    r"No space left on device": "The disk is full. Free some space under --out, --workdir and TMPDIR.",
    r"FAILED_READ_FILE.*? file (?:file:/+(?=/))?(.+?)/(\w+)/(?:part[=-]|_delta_log|[\w-]+\.parquet)": (
        _CORRUPTION_MESSAGE.format("{}", "a file of its table {} is missing or cannot be read")
    ),
    r"Failed to find the data source: delta|DELTA_CONFIGURE_SPARK_SESSION": (
        "This Spark session has no Delta Lake. Start it with the jars from `prs-spark jars`, "
        "or let prs_spark.get_session() start one."
    ),
    r'(No FileSystem for scheme "\w+"|Class \S+FileSystem not found)': (
        "Spark cannot access that storage ({}). Use spark-submit with its Hadoop connector, or a local path."
    ),
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise a recognised Spark, Delta or system error as an `InputError`, without the JVM stack trace."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for pattern, message in _MESSAGES_BY_ERROR_PATTERN.items():
            # A task's traceback lists its causes first, so the last match is the error that it raised.
            if matches := list(re.finditer(pattern, str(error))):
                raise InputError(message.format(*matches[-1].groups())) from error
        raise


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def format_option(parameter_name: str) -> str:
    """Return the command-line option for `parameter_name`, which is how messages refer to a parameter."""
    return "--" + parameter_name.rstrip("_").replace("_", "-")
