"""The module of each command, by command name. It is imported when the command is first used."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

COMMAND_MODULES = {
    "import-genotypes": "prs_spark.commands.import_genotypes",
    "import-sumstats": "prs_spark.commands.import_sumstats",
    "import-weights": "prs_spark.commands.import_weights",
    "import-ld": "prs_spark.commands.import_ld",
    "qc": "prs_spark.commands.qc",
    "ld": "prs_spark.commands.ld",
    "gwas": "prs_spark.commands.gwas",
    "fit": "prs_spark.commands.fit",
    "ancestry": "prs_spark.commands.ancestry",
    "score": "prs_spark.commands.score",
    "combine": "prs_spark.commands.combine",
    "evaluate": "prs_spark.commands.evaluate",
    "risk": "prs_spark.commands.risk",
    "explain": "prs_spark.commands.explain",
    "export": "prs_spark.commands.export",
    "run": "prs_spark.pipeline.run",
    "info": "prs_spark.commands.info",
    "check": "prs_spark.commands.check",
    "upgrade": "prs_spark.commands.upgrade",
    "remove-samples": "prs_spark.commands.remove_samples",
    "simulate": "prs_spark.commands.simulate",
    "demo": "prs_spark.commands.demo",
}


def load_command(name: str) -> Callable[..., Any]:
    """Return the public function of the command `name`."""
    return getattr(import_module(COMMAND_MODULES[name]), name.replace("-", "_"))
