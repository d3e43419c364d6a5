"""Conversion of a cohort to the newest format, and merging of its small shards."""

from prs_spark.datasets import shard_scan
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.cohort_tables import ShardMetadata
from prs_spark.engine.shard_rewrite import rewrite_shards
from prs_spark.errors import require
from prs_spark.store.layout import FORMAT_VERSION
from prs_spark.store.transaction import DatasetTransaction


def find_shards_to_rewrite(cohort: CohortDataset) -> list[list[int]]:
    """Return groups of shard IDs: consecutive shards that fit in one, and other shards of an older format."""
    groups: list[list[ShardMetadata]] = []
    for shard in cohort.meta.shards:
        if (
            groups
            and shard.samples + sum(member.samples for member in groups[-1]) <= shard_scan.MAX_SHARD_SAMPLES
        ):
            groups[-1].append(shard)
        else:
            groups.append([shard])
    groups_to_rewrite = [
        group for group in groups if len(group) > 1 or group[0].format_version < FORMAT_VERSION
    ]
    return [[shard.shard for shard in group] for group in groups_to_rewrite]


def upgrade_cohort(cohort: CohortDataset) -> CohortDataset:
    """Rewrite the small and outdated shards of `cohort` in one commit.

    Samples retain their numeric IDs and batches, so existing scores remain valid and can be updated.
    """
    with DatasetTransaction(cohort.executor, cohort.path, CohortDataset, extend=True) as transaction:
        require(
            transaction.dataset_version == cohort.manifest.generation + 1,
            f"{cohort.label} was changed. Run this again.",
        )
        metadata = rewrite_shards(transaction, cohort.read_samples(), find_shards_to_rewrite(cohort))
        # These tables are rewritten so that their rows get checksums.
        transaction.overwrite_table("variants", cohort.iter_sorted("variants"))
        transaction.overwrite_table("gaps", cohort.read("gaps"))
        return transaction.commit_with_provenance(
            cohort.build, metadata, cohort.summary, cohort.manifest.provenance
        )
