"""Writers of a small reference genome, and of single-sample gVCF, all-sites and variant-only files."""

import numpy as np
import polars as pl

CHROMOSOME_LENGTH = 30_000
VCF_HEADER = """##fileformat=VCFv4.2
##contig=<ID=chr1>
##contig=<ID=chr2>
##INFO=<ID=END,Number=1,Type=Integer,Description="">
##FILTER=<ID=LowQual,Description="">
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="">
##FORMAT=<ID=GQ,Number=1,Type=Integer,Description="">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">
##FORMAT=<ID=MIN_DP,Number=1,Type=Integer,Description="">
#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t"""


def write_sequencing_vcf(path, sample_ids, *records):
    """Write `records`, each 'chrom pos ref alt filter info format call...', and return the path.

    `sample_ids` is one space-separated string.
    """
    rows = [[*fields[:2], ".", *fields[2:4], ".", *fields[4:]] for fields in map(str.split, records)]
    path.write_text(VCF_HEADER + "\n".join(["\t".join(sample_ids.split()), *map("\t".join, rows), ""]))
    return str(path)


def write_fasta(path, genome):
    """Write `genome`, which maps chromosomes to their bases, and return the path."""
    lines = []
    for chrom, bases in genome.items():
        lines.append(f">chr{chrom} a description\n")
        lines.extend(f"{bases[start : start + 60]}\n" for start in range(0, len(bases), 60))
    path.write_text("".join(lines))
    return str(path)


def simulate_reference_genome(rng):
    return {chrom: "".join(rng.choice(list("ACGT"), CHROMOSOME_LENGTH)) for chrom in "12"}


def simulate_snps(rng, genome, snp_count):
    """Return random SNPs of `genome` in the columns of `support.make_variant_table`, with ALT as a1."""
    rows = []
    for chrom, bases in genome.items():
        positions = rng.choice(np.arange(10, CHROMOSOME_LENGTH, 10), snp_count // 2, replace=False)
        for pos in np.sort(positions).tolist():
            ref = bases[pos - 1]
            alt = rng.choice(sorted(set("ACGT") - {ref}))
            rows.append((chrom, pos, f"rs{len(rows)}", alt, ref))
    return pl.DataFrame(rows, ["chrom", "pos", "id", "a1", "a2"], orient="row")


def write_single_sample_vcf(path, vcf_type, sample_id, genome, sites, dosages, quality_overrides=None):
    """Write the `dosages` of one sample at `sites`, and return the path.

    `vcf_type` is "gvcf", "all" for an all-sites VCF, or anything else for a variant-only VCF.
    `quality_overrides` maps site indices to 'FILTER GQ DP'. A site with an override always has a record.
    """
    records = []
    last_position_by_chrom = dict.fromkeys(genome, 0)

    def add_reference_block(chrom, end):
        if vcf_type == "gvcf" and last_position_by_chrom[chrom] < end:
            start = last_position_by_chrom[chrom] + 1
            records.append(
                f"chr{chrom} {start} {genome[chrom][start - 1]} <NON_REF> . END={end} GT:DP:GQ:MIN_DP "
                "0/0:30:60:25"
            )

    for site_index, ((chrom, pos, _, alt, ref), dosage) in enumerate(zip(sites.rows(), dosages, strict=True)):
        quality_override = (quality_overrides or {}).get(site_index)
        if not (dosage or quality_override or vcf_type == "all"):
            continue
        filter_status, gq, depth = (quality_override or "PASS 60 30").split()
        if chrom == "2":
            add_reference_block("1", CHROMOSOME_LENGTH)
            last_position_by_chrom["1"] = CHROMOSOME_LENGTH
        add_reference_block(chrom, pos - 1)
        last_position_by_chrom[chrom] = pos
        if vcf_type == "gvcf":
            alt = f"{alt},<NON_REF>" if dosage else "<NON_REF>"
        elif not dosage:
            alt = "."
        call = ["0/0", "0/1", "1/1"][int(dosage)]
        records.append(f"chr{chrom} {pos} {ref} {alt} {filter_status} . GT:GQ:DP {call}:{gq}:{depth}")
    add_reference_block("2", CHROMOSOME_LENGTH)
    return write_sequencing_vcf(path, sample_id, *records)
