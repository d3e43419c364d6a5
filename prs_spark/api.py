"""The public names, for type checkers and editors. At run time `prs_spark` imports each lazily."""

from prs_spark.commands.ancestry import ancestry
from prs_spark.commands.check import check
from prs_spark.commands.combine import combine
from prs_spark.commands.demo import demo
from prs_spark.commands.evaluate import evaluate
from prs_spark.commands.explain import explain
from prs_spark.commands.export import export
from prs_spark.commands.fit import fit
from prs_spark.commands.gwas import gwas
from prs_spark.commands.import_genotypes import import_genotypes
from prs_spark.commands.import_ld import import_ld
from prs_spark.commands.import_sumstats import import_sumstats
from prs_spark.commands.import_weights import import_weights
from prs_spark.commands.info import info
from prs_spark.commands.ld import ld
from prs_spark.commands.qc import qc
from prs_spark.commands.remove_samples import remove_samples
from prs_spark.commands.risk import risk
from prs_spark.commands.score import score
from prs_spark.commands.simulate import simulate
from prs_spark.commands.upgrade import upgrade
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.evaluation import Evaluation
from prs_spark.errors import InputError
from prs_spark.pipeline.run import run
from prs_spark.runtime.local_executor import LocalExecutor
from prs_spark.runtime.session import get_session
from prs_spark.stats.accuracy import r2max

__all__ = [
    "Dataset",
    "Evaluation",
    "InputError",
    "LocalExecutor",
    "ancestry",
    "check",
    "combine",
    "demo",
    "evaluate",
    "explain",
    "export",
    "fit",
    "get_session",
    "gwas",
    "import_genotypes",
    "import_ld",
    "import_sumstats",
    "import_weights",
    "info",
    "ld",
    "qc",
    "r2max",
    "remove_samples",
    "risk",
    "run",
    "score",
    "simulate",
    "upgrade",
]
