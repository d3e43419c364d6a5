"""Detection of genotype files that omit the homozygous-reference calls.

Such a file lists where samples differ from the reference, but not where they match it. If it were scored,
each absent call would be imputed from carriers, and every sample would seem to be at high risk.
"""

import numpy as np
import polars as pl

from prs_spark.errors import InputError

MISSING_REFERENCE_ADVICE = (
    "If the samples were sequenced at every site that is not listed, import the VCFs with "
    "--absent-is-reference and --fasta. Otherwise import their gVCFs."
)

NON_REF_ALLELE_PATTERN = r"<(NON_REF|\*|X)>"
_MAX_VARIANT_ONLY_SAMPLES = 10
_NON_CARRIER_FRACTION = 0.4  # of samples without the ALT allele, on a panel of very common variants
_HIGH_MISSING_RATE = 0.1


def validate_not_gvcf(path: str, alt: pl.Series, sample_count: int) -> None:
    """Reject the file at `path` if its ALT column `alt` has the symbolic allele of a gVCF.

    In a multi-sample file only a lone one counts, since joint calling may leave it beside real alleles.
    """
    symbolic_alts = alt.filter(alt.str.contains("<", literal=True))
    pattern = f"(?i){NON_REF_ALLELE_PATTERN}" if sample_count == 1 else f"(?i)^{NON_REF_ALLELE_PATTERN}$"
    if symbolic_alts.str.contains(pattern).any():
        advice = (
            "Add --fasta" if sample_count == 1 else "Import each sample's own gVCF, or genotype them jointly"
        )
        raise InputError(
            f"{path} is a gVCF: its reference calls are blocks, or have no ALT allele. {advice}."
        )


def diagnose_from_calls(
    moment_sums: np.ndarray, hard_call_mask: np.ndarray, site_ids: np.ndarray, sample_count: int
) -> str | None:
    """Describe the type of input if the genotypes seem to omit their reference calls, or return None.

    Args:
        moment_sums: (3, variants): the number of called samples, and the sums of their dosages and squared
            dosages.
        hard_call_mask: Flags the variants that have only hard calls.
        site_ids: Per variant, an ID that the ALT alleles of one site share.
        sample_count: The number of samples, called or not.
    """
    is_biallelic_hard_call = hard_call_mask & (moment_sums[0] > 0) & (np.bincount(site_ids)[site_ids] == 1)
    call_counts, dosage_sums, square_sums = moment_sums[:, is_biallelic_hard_call]
    if _has_homozygote_deficit(call_counts, dosage_sums, square_sums, sample_count):
        return _describe_merged_vcf(1 - call_counts.mean() / sample_count)
    return _detect_variant_only_vcf(moment_sums[0], moment_sums[1], site_ids, sample_count)


def diagnose_from_variants(variants: pl.DataFrame, sample_count: int) -> str | None:
    """Make the diagnosis of `diagnose_from_calls` from one batch's `variants` in a stored cohort.

    It uses only the columns `site`, `frequency`, `missingness` and `excluded`, so it is less sensitive, and
    it requires the effect allele to be ALT.
    """
    variants = variants.filter(pl.col("excluded").is_null(), pl.col("frequency").is_not_null())
    frequency = variants["frequency"].to_numpy()
    missingness = variants["missingness"].to_numpy()
    site_ids = variants["site"].to_numpy()
    call_counts = (1 - missingness) * sample_count
    is_biallelic = np.bincount(site_ids)[site_ids] == 1
    if (
        missingness[is_biallelic].sum() * sample_count >= 20
        and (frequency[is_biallelic] >= 0.5).mean() >= 0.98
    ):
        # Among the carriers of an allele of frequency p, its frequency is 1 / (2 - p).
        non_carrier_fractions = (1 / np.maximum(frequency[is_biallelic], 0.5) - 1) ** 2
        mean_missingness = missingness[is_biallelic].mean()
        if (
            mean_missingness >= 2 * _HIGH_MISSING_RATE
            and abs(mean_missingness - non_carrier_fractions.mean()) < 0.25
        ):
            return _describe_merged_vcf(mean_missingness)
    return _detect_variant_only_vcf(call_counts, 2 * frequency * call_counts, site_ids, sample_count)


def _describe_merged_vcf(missing_fraction: float) -> str:
    return (
        f"has no homozygous-reference calls, and {missing_fraction:.0%} of its calls are missing: it looks "
        "like a merge of variant-only VCFs, in which ./. stands for 0/0"
    )


def _has_homozygote_deficit(
    call_counts: np.ndarray, dosage_sums: np.ndarray, square_sums: np.ndarray, sample_count: int
) -> bool:
    """Return whether many calls are missing and one homozygous genotype is almost absent.

    Either homozygote may be the absent one, since a format conversion can swap the alleles.
    """
    missing_count = len(call_counts) * sample_count - call_counts.sum()
    if missing_count < max(20, _HIGH_MISSING_RATE * len(call_counts) * sample_count):
        return False
    het_counts = 2 * dosage_sums - square_sums
    hom_alt_counts = (square_sums - dosage_sums) / 2
    hom_ref_counts = call_counts - het_counts - hom_alt_counts
    minor_counts = np.minimum(dosage_sums, 2 * call_counts - dosage_sums)
    expected_hom_count = (
        minor_counts * (minor_counts - 1) / (4 * call_counts - 2)
    ).sum()  # homozygotes of the minor allele
    if (
        expected_hom_count >= 10
        and np.minimum(hom_ref_counts, hom_alt_counts).sum() <= 0.1 * expected_hom_count
    ):
        return True
    return bool(hom_ref_counts.sum() < 0.5 and het_counts.sum() >= max(10, 0.25 * call_counts.sum()))


def _detect_variant_only_vcf(
    call_counts: np.ndarray, dosage_sums: np.ndarray, site_ids: np.ndarray, sample_count: int
) -> str | None:
    """Describe the input as a variant-only VCF if it has too few sites without an ALT allele, or return None.

    On a fixed genotyping panel, a few samples are all homozygous for REF at many sites.
    """
    if sample_count > _MAX_VARIANT_ONLY_SAMPLES:
        return None
    site_call_counts = np.bincount(site_ids, call_counts) / np.maximum(np.bincount(site_ids), 1)
    site_alt_counts = np.bincount(site_ids, dosage_sums)[site_call_counts > 0]
    expected_hom_ref_sites = len(site_alt_counts) * _NON_CARRIER_FRACTION**sample_count
    max_hom_ref_sites = expected_hom_ref_sites / 8 if sample_count == 1 else expected_hom_ref_sites / 20
    # A file that counts REF at mostly rare variants also has few sites with a dosage of 0, but unlike a
    # variant-only VCF, it has few polymorphic sites.
    polymorphic_count = np.count_nonzero(site_alt_counts < 2 * site_call_counts[site_call_counts > 0] - 0.5)
    is_variant_only = (
        expected_hom_ref_sites >= 8
        and np.count_nonzero(site_alt_counts < 0.5) <= max_hom_ref_sites
        and polymorphic_count >= len(site_alt_counts) / 4
    )
    if sample_count == 1:  # whichever allele is counted, no sample is heterozygous at most sites of a panel
        heterozygous_count = np.count_nonzero(abs(site_alt_counts - 1) < 0.01)
        is_variant_only = is_variant_only or heterozygous_count > len(site_alt_counts) / 2 + 2 * np.sqrt(
            len(site_alt_counts)
        )
    if not is_variant_only:
        return None
    subject = "its one sample differs" if sample_count == 1 else f"one of its {sample_count} samples differs"
    return (
        f"lists only the sites where {subject} from the reference: it is a variant-only VCF, or comes "
        "from one"
    )
