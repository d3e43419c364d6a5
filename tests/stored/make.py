"""Store a small dataset of each kind, as a fixture for later releases. Run it once for each format version.

Usage: python tests/stored/make.py EMPTY_FOLDER. The folder's path ends up in the datasets' provenance.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

import numpy as np

import prs_spark
from prs_spark.datasets.loader import DATASET_CLASSES_BY_KIND
from prs_spark.store.layout import FORMAT_VERSION


def write_batch(cohort) -> str:
    """200 samples who share patterns. The windows hold hard calls, a few dosages, many, and no repeats."""
    rng = np.random.default_rng(0)
    sites = cohort.read("variants").sort("variant")
    copies = rng.binomial(2, 0.3, (len(sites), 200)).astype(float)
    copies[rng.random(copies.shape) < 0.01] = np.nan
    copies[:128] = copies[:128, rng.integers(20, size=200)]
    uncertain = np.repeat([0, 0, 0.1, 0.9, 0], 32)[: len(sites), None]
    copies = (copies + rng.uniform(-0.4, 0.4, copies.shape) * (rng.random(copies.shape) < uncertain)).clip(
        0, 2
    )
    lines = ["##fileformat=VCFv4.2", '##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">']
    lines += [f"##contig=<ID={chrom}>" for chrom in sites["chrom"].unique(maintain_order=True)]
    names = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
    lines.append("\t".join([*names, *(f"later{n}" for n in range(200))]))
    for site, row in zip(
        sites["chrom", "pos", "id", "other_allele", "effect_allele"].rows(), copies, strict=True
    ):
        values = ["." if np.isnan(value) else f"{value:.3f}" for value in row]
        lines.append("\t".join([*map(str, site), ".", ".", ".", "DS", *values]))
    Path("later.vcf").write_text("\n".join(lines) + "\n")
    return "later.vcf"


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"format{FORMAT_VERSION}.tar.gz")
    os.chdir(sys.argv[1])
    spark = prs_spark.get_session()
    cohort = prs_spark.simulate(
        spark, samples=120, variants=150, ancestries=2, missing_rate=0.01, pheno_out="y.tsv", out="cohort"
    )
    prs_spark.import_genotypes(spark, write_batch(cohort), out="cohort", append=True)
    prs_spark.gwas(spark, "cohort", pheno="y.tsv", trait="trait1", out="sumstats")
    prs_spark.ld(spark, "cohort", max_block_size=60, out="ld")
    prs_spark.fit(spark, method="ridge", h2=0.3, plain=True, sumstats="sumstats", ld="ld", out="weights")
    prs_spark.ancestry(
        spark, "cohort", reference="cohort", labels="y.tsv", label_column="ancestry", pcs=2, out="ancestry"
    )
    prs_spark.score(spark, "cohort", weights="weights", ancestry="ancestry", out="scores")
    rows = {
        kind: {
            table: len(prs_spark.info(spark, kind).read(table))
            for table in DATASET_CLASSES_BY_KIND[kind].layouts
        }
        for kind in DATASET_CLASSES_BY_KIND
    }
    Path("rows.json").write_text(json.dumps(rows))
    with tarfile.open(archive, "x:gz") as tar:
        for name in (*DATASET_CLASSES_BY_KIND, "rows.json"):
            tar.add(name, filter=lambda member: None if member.name.endswith(".crc") else member)
