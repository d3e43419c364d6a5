"""The public cohort dataset: its tables, and the methods that scan them in tasks."""

from typing import TYPE_CHECKING

from prs_spark.datasets.cohort_tables import CohortTables
from prs_spark.datasets.dosages import build_dosage_frame
from prs_spark.formats.files import IdsInput

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class CohortDataset(CohortTables):
    """A cohort's samples, variants and genotypes, as `import_genotypes` and `simulate` return them.

    Each table attribute is a Spark DataFrame. `read(name)` returns the same table in polars.

    Attributes:
        samples: One row per sample, with its IDs, sex and import batch.
        variants: One row per ALT allele, with its position, alleles, effect allele frequency, missingness and
            INFO score.
        genotypes: The encoded calls, with one row per shard and window of 32 variants. `dosages` decodes
            them.
        gaps: One row per batch and variant at which that batch has no call.
        reference_calls: The intervals in which sequenced samples are homozygous for the reference allele.
        withdrawn: The hashed IDs of withdrawn participants.
    """

    def dosages(self, variants: IdsInput, keep: IdsInput | None = None) -> "DataFrame":
        """Return the effect allele dosages of selected variants, with one row per sample and variant.

        The result is lazy: tasks decode the genotypes when the DataFrame is evaluated.

        Args:
            variants: Variant IDs, or positions such as 1:1000, as a list, a DataFrame or a file path.
            keep: The samples to include, in the same forms. Default: all samples.

        Returns:
            A Spark DataFrame with the columns `fid`, `iid`, `chrom`, `pos`, `id`, `effect_allele`,
            `other_allele` and `dosage`. The dosage is between 0 and 2, or null for a missing call.
        """
        return build_dosage_frame(self, variants, keep)
