"""Hashed IDs of the samples used in a GWAS or a fit, by which later sample overlap is detected."""

import numpy as np
import polars as pl

from prs_spark.errors import require
from prs_spark.formats.samples import NO_FAMILY
from prs_spark.store.redaction import hash_id

GWAS_ROLE = "GWAS"
TRAINING_ROLE = "training"
TUNING_ROLE = "tuning"
ROLE_AND_HASH_COLUMNS = ["role", "fid_hash", "iid_hash"]


def _hash_ids(ids: pl.Series) -> np.ndarray:
    return np.fromiter(map(hash_id, ids), np.int64, len(ids))


def hash_samples(samples: pl.DataFrame, role: str) -> pl.DataFrame:
    """Return the `role`, `fid_hash` and `iid_hash` of `samples`. A missing FID has the hash 0."""
    fid_hashes = np.where((samples["fid"] == NO_FAMILY).to_numpy(), 0, _hash_ids(samples["fid"]))
    frame = pl.DataFrame({"fid_hash": fid_hashes, "iid_hash": _hash_ids(samples["iid"])})
    return frame.with_columns(role=pl.lit(role)).select(ROLE_AND_HASH_COLUMNS)


def match_hashes(hashes: pl.DataFrame, other_hashes: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `other_hashes` that match a row of `hashes`, with that row's `index`.

    As in all sample matching, the IIDs must be equal, and so must the FIDs if both samples have one.
    """
    indexed_hashes = hashes.select("iid_hash", family="fid_hash").with_row_index()
    is_fid_compatible = (
        (pl.col("family") == pl.col("fid_hash")) | (pl.col("family") == 0) | (pl.col("fid_hash") == 0)
    )
    return indexed_hashes.join(other_hashes, "iid_hash").filter(is_fid_compatible)


def get_membership_mask(member_hashes: pl.DataFrame, samples: pl.DataFrame) -> np.ndarray:
    """Return a mask of the `samples` whose hashed IDs are in `member_hashes`."""
    is_member = np.zeros(len(samples), bool)
    if len(member_hashes) and len(samples):
        is_member[match_hashes(hash_samples(samples, ""), member_hashes)["index"].to_numpy()] = True
    return is_member


def validate_no_overlap(
    training_hashes: pl.DataFrame,
    samples: pl.DataFrame,
    sample_role: str,
    dataset_label: str,
    extra_advice: str = "",
) -> None:
    """Raise an `InputError` if any of `samples` was used to build a dataset.

    Args:
        training_hashes: The roles and ID hashes of the dataset's GWAS, training and tuning samples.
        samples: The samples to check.
        sample_role: What `samples` are used for, such as "tuning", for the message.
        dataset_label: The dataset's name in the message.
        extra_advice: Text that follows "--keep" in the message.
    """
    if training_hashes.is_empty():
        return
    matches = match_hashes(hash_samples(samples, ""), training_hashes)
    roles = " or ".join(matches["role"].unique().sort())
    overlapping_samples = samples[matches["index"].unique().sort()]
    require(
        overlapping_samples.is_empty(),
        f"{len(overlapping_samples):,} of the {len(samples):,} {sample_role} samples, such as "
        f"{', '.join(overlapping_samples['iid'][:3])}, are {roles} samples of {dataset_label}, which would "
        f"inflate the accuracy. Select other samples with --keep{extra_advice}. If they are different "
        "individuals with the same IDs, add --allow-overlap.",
    )
