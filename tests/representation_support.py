"""Random haplotypes at multiallelic, MNP and repeat loci, and their equivalent VCF representations."""

import os
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from sequence_support import write_fasta, write_sequencing_vcf

LOCUS_LENGTH = 50
JOINT_STYLES = ("joint", "split", "minimal", "atomic")


def get_case_count(default):
    """Return the number of loci or samples for a property test: PRS_SPARK_PROPERTY_CASES, or `default`."""
    return int(os.environ.get("PRS_SPARK_PROPERTY_CASES", default))


@dataclass
class SimulatedLocus:
    start: int  # the position of the first base of `ref`
    ref: str  # spans every variant of the locus, with padding
    haplotypes: list  # each is a list of canonical (pos, ref, alt); the first is empty
    calls: np.ndarray  # (samples, 2) indices into `haplotypes`
    max_shift: int  # the maximum right shift of its indels, in bases

    @property
    def variants(self):
        return sorted({variant for haplotype in self.haplotypes for variant in haplotype})

    @property
    def is_triallelic_snp(self):
        return [(pos, len(ref + alt)) for pos, ref, alt in self.variants] == [(self.variants[0][0], 2)] * 2

    def select_carried(self, sample_slice):
        """Drop a triallelic SNP's haplotypes that `sample_slice` does not carry. Return other loci as is."""
        if not self.is_triallelic_snp:
            return self
        carried_indices = np.union1d(
            0, self.calls[sample_slice] if self.calls[sample_slice].any() else self.start % 2 + 1
        )
        calls = np.zeros_like(self.calls)
        calls[sample_slice] = carried_indices.searchsorted(self.calls[sample_slice])
        return replace(self, haplotypes=[self.haplotypes[index] for index in carried_indices], calls=calls)

    def count_alt_alleles(self, variant):
        """Return each sample's dosage of `variant`, a (pos, ref, alt) tuple."""
        return np.array([variant in haplotype for haplotype in self.haplotypes])[self.calls].sum(axis=1)

    def count_ref_alleles(self, variant):
        """Count the haplotypes that have no ALT allele of the same position, REF and type."""
        pos, ref, alt = variant
        site = [
            other
            for other in self.variants
            if other[:2] == (pos, ref) and (len(other[2]) == 1) == (len(alt) == 1)
        ]
        return 2 - sum(map(self.count_alt_alleles, site))

    def get_haplotype_sequence(self, index):
        """Return `ref` with the variants of haplotype `index` applied."""
        sequence = self.ref
        for pos, ref, alt in sorted(self.haplotypes[index], reverse=True):
            sequence = sequence[: pos - self.start] + alt + sequence[pos - self.start + len(ref) :]
        return sequence


def choose_base(rng, excluded):
    return str(rng.choice(sorted(set("ACGT") - set(excluded))))


def simulate_locus(rng, offset, sample_count):
    """Simulate a locus that starts after `offset` bases. Return its reference bases and the locus."""
    bases = "".join(rng.choice(list("ACGT"), LOCUS_LENGTH))
    anchor_index, max_shift = 15, 0
    pos = offset + anchor_index + 1

    def create_snp(index, excluded=""):
        return (
            pos + index,
            bases[anchor_index + index],
            choose_base(rng, bases[anchor_index + index] + excluded),
        )

    locus_type = rng.choice(["snp", "triallelic", "mnp", "repeat", "snp and insertion"])
    if locus_type == "snp":
        haplotypes, length = [[create_snp(0)]], 1
    elif locus_type == "triallelic":
        first_snp = create_snp(0)
        haplotypes, length = [[first_snp], [create_snp(0, first_snp[2])]], 1
    elif locus_type == "mnp":
        snps = [create_snp(index) for index in range(3)]
        bit_masks = rng.choice(np.arange(1, 8), rng.integers(1, 4), replace=False)
        haplotypes, length = (
            [[snp for bit, snp in enumerate(snps) if bit_mask >> bit & 1] for bit_mask in bit_masks],
            3,
        )
    else:
        repeat_unit = "".join(rng.permutation(list("ACGT"))[: rng.integers(1, 4)])
        anchor = choose_base(rng, repeat_unit)
        repeat = anchor + repeat_unit * 5 + choose_base(rng, repeat_unit)
        bases = bases[:anchor_index] + repeat + bases[anchor_index + len(repeat) :]
        indels = [
            (pos, anchor, anchor + repeat_unit),
            (pos, anchor, anchor + 2 * repeat_unit),
            (pos, anchor + repeat_unit, anchor),
        ]
        haplotypes = [[indels[index]] for index in rng.choice(3, rng.integers(1, 4), replace=False)]
        if locus_type == "snp and insertion":
            haplotypes = [[create_snp(0)], [indels[0]]]
        length, max_shift = len(repeat), 3 * len(repeat_unit)
    left_padding, right_padding = rng.integers(0, 3, 2)
    ref = bases[anchor_index - left_padding : anchor_index + length + right_padding]
    calls = rng.integers(0, len(haplotypes) + 1, (sample_count, 2))
    return bases, SimulatedLocus(pos - left_padding, ref, [[], *haplotypes], calls, max_shift)


class SimulatedCohort:
    """Diploid samples at consecutive simulated loci on chromosome 1."""

    def __init__(self, seed, locus_count, sample_count):
        self.rng = np.random.default_rng(seed)
        simulated = [
            simulate_locus(self.rng, index * LOCUS_LENGTH, sample_count) for index in range(locus_count)
        ]
        self.genome = "".join(bases for bases, _ in simulated)
        self.loci = [locus for _, locus in simulated]
        self.sample_ids = [f"s{index}" for index in range(sample_count)]
        self.dosages_by_variant = {
            variant: locus.count_alt_alleles(variant) for locus in self.loci for variant in locus.variants
        }

    def write_fasta(self, path):
        return write_fasta(path, {"1": self.genome})

    def shift_right(self, variant, max_shift):
        """Shift an indel right along its repeat by a random offset of at most `max_shift` bases."""
        pos, ref, alt = variant
        for _ in range(self.rng.integers(0, max_shift + 1) if len(ref) != len(alt) else 0):
            next_base = self.genome[pos - 1 + len(ref)]
            pos, ref, alt = pos + 1, ref[1:] + next_base, alt[1:] + next_base
        return pos, ref, alt

    def list_records(self, locus, style):
        """Return (pos, ref, ALT list, calls) for each record of `locus` in `style`, one of `JOINT_STYLES`."""
        indices = range(1, len(locus.haplotypes))
        alts = [locus.get_haplotype_sequence(index) for index in indices]
        if style == "joint":
            return [(locus.start, locus.ref, alts, locus.calls)]
        if style == "atomic":
            return [
                (
                    pos,
                    ref,
                    [alt],
                    np.array([(pos, ref, alt) in haplotype for haplotype in locus.haplotypes])[locus.calls]
                    * 1,
                )
                for pos, ref, alt in locus.variants
            ]
        records = []
        for index, alt in zip(indices, alts, strict=True):
            pos, ref = locus.start, locus.ref
            if style == "minimal" and len(locus.haplotypes[index]) == 1:
                pos, ref, alt = self.shift_right(locus.haplotypes[index][0], locus.max_shift)
            records.append((pos, ref, [alt], (locus.calls == index) * 1))
        return sorted(records, key=lambda record: record[0])

    def write_joint_vcf(self, path, style, sample_slice=slice(None), omits_alleles=False):
        """Write the samples in `sample_slice` as one VCF in `style`, and return the path.

        With `omits_alleles`, a triallelic SNP lists only the ALT alleles that they carry, or one if none.
        """
        loci = [locus.select_carried(sample_slice) for locus in self.loci] if omits_alleles else self.loci
        lines = [
            f"chr1 {pos} {ref} {','.join(alts)} . . GT {' '.join(f'{a}/{b}' for a, b in calls[sample_slice])}"
            for locus in loci
            for pos, ref, alts, calls in self.list_records(locus, style)
        ]
        return write_sequencing_vcf(path, " ".join(self.sample_ids[sample_slice]), *lines)

    def write_gvcf(self, path, sample_index):
        """Write the gVCF of one sample, with a random style at each locus, and return the path."""
        lines = []
        next_pos = 1

        def add_reference_block(end):
            if next_pos <= end:
                lines.append(f"chr1 {next_pos} {self.genome[next_pos - 1]} <NON_REF> . END={end} GT 0/0")

        for locus in self.loci:
            for pos, ref, alts, calls in self.list_records(locus, self.rng.choice(JOINT_STYLES)):
                if calls[sample_index].any():
                    add_reference_block(pos - 1)
                    call = "/".join(map(str, calls[sample_index]))
                    lines.append(f"chr1 {pos} {ref} {','.join(alts)},<NON_REF> . . GT {call}")
                    next_pos = max(next_pos, pos + len(ref))
        add_reference_block(len(self.genome))
        return write_sequencing_vcf(path, self.sample_ids[sample_index], *lines)

    def create_model(self, is_shifted):
        """Return a weight on one allele of each variant, and the samples' expected scores.

        With `is_shifted`, indels are not left-aligned. Their effect allele is always ALT, since the calls of
        a non-carrier cannot distinguish an insertion from the opposite deletion.
        """
        rows = []
        scores = np.zeros(len(self.sample_ids))
        for locus in self.loci:
            variant_count_by_site = Counter(variant[:2] for variant in locus.variants)
            has_deletion = any(len(ref) > 1 for _, ref, _ in locus.variants)
            for variant in locus.variants:
                pos, ref, alt = self.shift_right(variant, locus.max_shift * is_shifted)
                if has_deletion and len(ref) < len(alt):
                    continue  # with its deletion, it would be a duplicate row with swapped alleles
                weight = self.rng.normal()
                is_on_ref = (
                    len(ref + alt) == 2
                    and variant_count_by_site[variant[:2]] > 1
                    and self.rng.random() < 0.03
                )
                rows.append(("1", pos, *((ref, alt) if is_on_ref else (alt, ref)), weight))
                scores += weight * (
                    locus.count_ref_alleles(variant) if is_on_ref else self.dosages_by_variant[variant]
                )
        columns = ["chr_name", "chr_position", "effect_allele", "other_allele", "effect_weight"]
        return pl.DataFrame(rows, columns, orient="row"), scores
