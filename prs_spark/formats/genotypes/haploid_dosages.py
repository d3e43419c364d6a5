"""Haploid calls in a VCF: which samples are haploid, and whether their DS ranges up to 1 or up to 2.

Tools differ on that scale, and no header declares it. The ploidy of GT identifies the haploid samples.
Without GT, the reported sex does.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import polars as pl

from prs_spark.errors import InputError
from prs_spark.formats.genotypes.base import PLOIDY_RECORD_COUNT, infer_sex_from_ploidy
from prs_spark.formats.samples import MALE
from prs_spark.formats.sites import X_NON_PAR_BOUNDS, is_par_contig, normalise_chromosomes
from prs_spark.kernels.genotype_codec import HAPLOID_PADDING

_MAX_HAPLOID_DOSAGE = 1.01
_MAX_INSPECTED_GENOTYPES = 1 << 28  # inspection stops here, even if the evidence is insufficient
_MIN_HAPLOID_ALT_CALLS = 100  # needed to determine the scale
# A female who carries common alleles in `_MIN_CARRIER_WINDOWS` windows of this size is homozygous in some.
_WINDOW_BASES = 200_000
_MIN_CARRIER_WINDOWS = 100

# A record's position, its GT as (samples, 2) allele indices, and its DS as (ALT alleles, samples).
PloidyObservation = tuple[int, np.ndarray | None, np.ndarray | None]


@lru_cache(maxsize=1024)
def get_haploid_chromosome(contig: str, autosome_count: int) -> str | None:
    """Return X, Y or MT for `contig`, or None if it is another chromosome or is named as pseudo-autosomal."""
    contig_series = pl.Series([contig])
    chrom = normalise_chromosomes(contig_series, autosome_count=autosome_count)[0]
    return (
        chrom if chrom in ("X", "Y", "MT") and not is_par_contig(contig_series, autosome_count)[0] else None
    )


@lru_cache(maxsize=1024)
def is_autosome(contig: str, autosome_count: int) -> bool:
    return str(normalise_chromosomes(pl.Series([contig]), autosome_count=autosome_count)[0]).isdecimal()


def get_x_non_par_bounds(build: str | None, in_every_build: bool) -> tuple[int, int]:
    """Return the first and last position of the non-pseudo-autosomal part of X, where males are haploid.

    If `build` is unknown, return the intersection over all builds if `in_every_build`, else the union.
    """
    bounds = [X_NON_PAR_BOUNDS[build]] if build in X_NON_PAR_BOUNDS else X_NON_PAR_BOUNDS.values()
    starts, ends = zip(*bounds, strict=True)
    return (max(starts), min(ends)) if in_every_build else (min(starts), max(ends))


class _PloidyEvidence:
    """Per-sample evidence on ploidy and on the scale of DS, accumulated over records."""

    def __init__(self, sample_count: int) -> None:
        self.haploid_counts = np.zeros(sample_count, np.int32)  # calls in GT
        self.diploid_counts = np.zeros(sample_count, np.int32)
        # The number of dosages that would be the maximum on either scale.
        self.all_alt_counts = np.zeros(sample_count, np.int32)
        self.has_dosage_above_one = np.zeros(sample_count, bool)
        self.has_dosage_without_call = np.zeros(sample_count, bool)  # DS is above 0 where GT is missing
        self.carrier_window_counts = np.zeros(sample_count, np.int32)
        self.has_dosages = False
        self._last_window = np.full(sample_count, -1)

    def add_record(self, pos: int, calls: np.ndarray | None, dosages: np.ndarray | None) -> None:
        """Add the evidence of one `PloidyObservation`."""
        is_called = np.zeros(len(self.all_alt_counts), bool)
        has_only_alt = is_called
        if calls is not None:
            is_haploid = (calls[:, 0] >= 0) & (calls[:, 1] == HAPLOID_PADDING)
            is_diploid = (calls[:, 0] >= 0) & (calls[:, 1] >= 0)
            self.haploid_counts += is_haploid
            self.diploid_counts += is_diploid
            is_called = is_haploid | is_diploid
            has_only_alt = (calls[:, 0] > 0) & (is_haploid | (calls[:, 1] > 0))
        if dosages is None:
            return
        self.has_dosages = True
        total_dosages = np.nansum(dosages, axis=0)
        self.all_alt_counts += np.where(is_called, has_only_alt & (total_dosages > 0), total_dosages > 0.9)
        self.has_dosage_above_one |= total_dosages > _MAX_HAPLOID_DOSAGE
        self.has_dosage_without_call |= ~is_called & (total_dosages > 0)
        if total_dosages.mean() >= 0.5:
            is_new_carrier = (total_dosages > 0.9) & (self._last_window < pos // _WINDOW_BASES)
            self.carrier_window_counts += is_new_carrier
            self._last_window[is_new_carrier] = pos // _WINDOW_BASES

    @property
    def has_ambiguous_ploidy(self) -> np.ndarray:
        """The mask of the samples that have no GT, and whose dosages fit both ploidies."""
        return (
            self.has_dosage_without_call
            & ~self.has_dosage_above_one
            & (self.haploid_counts + self.diploid_counts == 0)
        )

    def infer_sex_from_calls(self) -> np.ndarray:
        return infer_sex_from_ploidy(self.haploid_counts, self.diploid_counts)

    def infer_likely_sex(self, reported_sex: np.ndarray) -> np.ndarray:
        """Return each sample's sex code: as reported, else from GT, else from its dosages, else 0."""
        sex = np.where(reported_sex == 0, self.infer_sex_from_calls(), reported_sex)
        seems_haploid = self.has_ambiguous_ploidy & (self.carrier_window_counts >= _MIN_CARRIER_WINDOWS)
        return np.where((sex == 0) & seems_haploid, MALE, sex)

    def flag_haploid_samples(self, chrom: str, reported_sex: np.ndarray) -> np.ndarray:
        """Flag the samples whose dosages reveal the scale on `chrom`.

        These are the samples that are haploid in GT if there are any, else males on X and all on Y or MT.
        """
        is_haploid_in_gt = self.haploid_counts > self.diploid_counts
        if is_haploid_in_gt.any():
            return is_haploid_in_gt
        return self.infer_likely_sex(reported_sex) == MALE if chrom == "X" else np.ones_like(is_haploid_in_gt)

    def flag_unresolved_samples(self, chrom: str, reported_sex: np.ndarray) -> np.ndarray:
        """Flag the samples whose ploidy on X follows from neither their sex nor their genotypes."""
        return self.has_ambiguous_ploidy & (self.infer_likely_sex(reported_sex) == 0) & (chrom == "X")

    def is_sufficient(self, chrom: str, reported_sex: np.ndarray) -> bool:
        """Return whether the evidence so far determines the scale on `chrom` and each sample's ploidy."""
        if not self.has_dosages:
            return bool((self.haploid_counts + self.diploid_counts).any())
        is_haploid = self.flag_haploid_samples(chrom, reported_sex)
        is_scale_known = (
            not is_haploid.any() or self.all_alt_counts[is_haploid].sum() >= _MIN_HAPLOID_ALT_CALLS
        )
        return bool(is_scale_known and not self.flag_unresolved_samples(chrom, reported_sex).any())


class HaploidDosageScaler:
    """The scale of haploid DS on each chromosome, which is inferred on the driver and applied in tasks."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._build: str | None = None
        self.max_dosage_by_chromosome: dict[str, int] = {}  # the upper limit of a haploid DS: 1 or 2
        self._presumed_haploid_masks: dict[str, np.ndarray] = {}  # haploid samples, where GT does not say
        self._diploid_coded_chromosomes: set[str] = set()  # where GT has two alleles even if haploid

    def infer_scale_and_sex(
        self,
        chrom: str,
        observations: Iterable[PloidyObservation],
        reported_sex: np.ndarray,
        build: str | None,
        sample_ids: list[str],
    ) -> np.ndarray:
        """Consume `observations` until the scale on `chrom` is determined, and store that scale.

        Returns:
            Each sample's sex code as inferred from its genotypes, or 0 if unknown.
        """
        self._build = build
        evidence = _PloidyEvidence(len(reported_sex))
        for record_count, observation in enumerate(observations, 1):
            evidence.add_record(*observation)
            is_at_limit = record_count * len(reported_sex) >= _MAX_INSPECTED_GENOTYPES
            if record_count % PLOIDY_RECORD_COUNT == 0 and (
                is_at_limit or evidence.is_sufficient(chrom, reported_sex)
            ):
                break
        if evidence.has_dosages:
            self._resolve_scale(chrom, evidence, reported_sex)
            unresolved_indices = np.flatnonzero(evidence.flag_unresolved_samples(chrom, reported_sex))
            if len(unresolved_indices) and self.max_dosage_by_chromosome.get(chrom) != 2:
                raise InputError(
                    f"{self._path} has DS without GT on chromosome X, and in {len(unresolved_indices):,} "
                    f"samples of unknown sex, such as {sample_ids[unresolved_indices[0]]}, it never exceeds "
                    "1. They may be haploid males or diploid females. Give every sample's sex with --sex; "
                    "for `qc`, to import-genotypes."
                )
        return np.where(
            reported_sex == 0, evidence.infer_likely_sex(reported_sex), evidence.infer_sex_from_calls()
        )

    def _resolve_scale(self, chrom: str, evidence: _PloidyEvidence, reported_sex: np.ndarray) -> None:
        """Store the maximum haploid dosage on `chrom`, and the samples that are presumed haploid there."""
        is_haploid = evidence.flag_haploid_samples(chrom, reported_sex)
        if not is_haploid.any():
            return
        is_informative = is_haploid & ((evidence.all_alt_counts > 0) | evidence.has_dosage_above_one)
        is_coded_diploid = (evidence.diploid_counts > evidence.haploid_counts)[is_haploid].mean() > 0.5
        if is_informative.any():  # by majority, so that one misreported sex does not halve all males' dosages
            self.max_dosage_by_chromosome[chrom] = (
                2 if evidence.has_dosage_above_one[is_informative].mean() > 0.5 else 1
            )
        else:
            self.max_dosage_by_chromosome[chrom] = (
                2 if is_coded_diploid else self.max_dosage_by_chromosome.get("X", 1)
            )
        if is_coded_diploid:
            self._diploid_coded_chromosomes.add(chrom)
        is_male = evidence.infer_likely_sex(reported_sex) == MALE
        self._presumed_haploid_masks[chrom] = is_male if chrom == "X" else np.ones_like(is_male)

    def rescale_dosages(
        self, chrom: str, pos: int, calls: np.ndarray | None, dosages: np.ndarray
    ) -> int | None:
        """Scale the haploid `dosages` (ALT alleles, samples) to range from 0 to 2, in place.

        Returns:
            The index of a sample whose DS contradicts its sex, or None.
        """
        if self.max_dosage_by_chromosome.get(chrom) == 2:
            return None
        is_haploid_in_gt = np.zeros(dosages.shape[1], bool)
        if calls is not None:
            is_haploid_in_gt = (calls[:, 1] == HAPLOID_PADDING) & (calls[:, 0] >= 0)
        is_haploid = is_haploid_in_gt
        if chrom in self._presumed_haploid_masks and self._is_haploid_position(
            chrom, pos, in_every_build=False
        ):
            is_gt_uninformative = calls is None or chrom in self._diploid_coded_chromosomes or calls[:, 0] < 0
            is_haploid = is_haploid_in_gt | (self._presumed_haploid_masks[chrom] & is_gt_uninformative)
        if not is_haploid.any():
            return None
        exceeds_scale = is_haploid & (dosages > _MAX_HAPLOID_DOSAGE).any(axis=0)
        if not exceeds_scale.any():
            dosages[:, is_haploid] *= 2
        elif not (exceeds_scale & is_haploid_in_gt).any() and self._is_haploid_position(
            chrom, pos, in_every_build=True
        ):
            return int(np.argmax(exceeds_scale))
        return None

    def _is_haploid_position(self, chrom: str, pos: int, in_every_build: bool) -> bool:
        non_par_start, non_par_end = get_x_non_par_bounds(self._build, in_every_build)
        return chrom != "X" or non_par_start <= pos <= non_par_end
