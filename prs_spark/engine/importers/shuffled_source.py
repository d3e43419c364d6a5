"""The base class of genotype sources that are not ordered by variant in a file, and so need a shuffle."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from prs_spark.formats.genotypes.base import GenotypeFile, RecordRange
from prs_spark.formats.genotypes.call_filters import RemovedCalls
from prs_spark.kernels.genotype_matrix import PackedGenotypes
from prs_spark.runtime.executor import TaskGraph

DATAFRAME_LABEL = "<genotypes DataFrame>"


class ShuffledGenotypeSource(GenotypeFile):
    """A genotype source that stays on the driver, and builds the tasks that read it."""

    is_listed_in_tasks = False

    @abstractmethod
    def build_read_tasks(
        self, task_specs: Sequence[tuple[RecordRange, Any]], rows_per_chunk: int
    ) -> TaskGraph:
        """Return a task graph with one item for each (records, parameters) pair of `task_specs`.

        An item holds the parameters, an iterator over the records' genotypes as `read_genotypes` would yield
        them, and the counts of removed calls.
        """

    def read_genotypes(
        self, records: RecordRange, rows_per_chunk: int, removed_calls: RemovedCalls
    ) -> Iterator[PackedGenotypes]:
        raise TypeError("A shuffled genotype source can be read only through build_read_tasks.")
