"""Tests that no dataset or run record retains a withdrawn ID, even after its cohort is moved."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from sequence_support import write_fasta, write_sequencing_vcf
from support import (
    make_variant_table,
    read_genotype_file,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_weights,
)

import prs_spark
from prs_spark import InputError
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.store.manifest import read_manifest_history
from prs_spark.store.transaction import DatasetTransaction

RNG = np.random.default_rng(3)
DOSAGES = simulate_dosages(RNG, 10, 60)
WEIGHTS = RNG.normal(size=10)
IIDS = [f"P{index}00123" for index in range(1, 61)]
WITHDRAWN_IID = IIDS[0]


def find_occurrences(directory, iid):
    """Return the files under `directory` with `iid` in their path, their bytes or their decompressed rows."""
    paths = []
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        contents = str(path).encode() + path.read_bytes()
        if path.suffix == ".parquet":
            contents += str(pq.ParquetFile(path).read().to_pylist()).encode()
        elif path.suffix == ".gz":
            contents += gzip.decompress(path.read_bytes())
        if iid.encode() in contents:
            paths.append(path)
    return paths


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run the test in a temporary directory with the removal list list.txt and the scoring file m.txt."""
    monkeypatch.chdir(tmp_path)
    write_delimited(Path("list.txt"), WITHDRAWN_IID)
    write_weights("m.txt", make_variant_table(10), WEIGHTS)


@pytest.mark.parametrize("is_pipeline_step", [False, True])
def test_remove_samples_redacts_the_id_in_a_batch_file_name(executor, is_pipeline_step):
    Path("batches").mkdir()
    write_bed("batches/A", DOSAGES[:, 1:], sample_ids=IIDS[1:])
    write_bed(f"batches/{WITHDRAWN_IID}_wgs", DOSAGES[:, :1], sample_ids=IIDS[:1])
    pipeline_path = Path("p.toml")
    import_step = (
        '[steps.cohort]\ncommand = "import-genotypes"\nappend = true\neach = "batches/*.bed"\n'
        'files = "{each}"\nout = "out/datasets/cohort"\n'
    )
    pipeline_path.write_text(f'folder = "out/pipeline"\n{import_step}')
    prs_spark.run(executor, pipeline_path)
    DeltaTable("out/datasets/cohort/manifest").optimize.compact()
    assert {path.parent.name for path in find_occurrences("out", WITHDRAWN_IID)} >= {"manifest", "_runs"}

    if is_pipeline_step:
        removal_step = (
            '[steps.removal]\ncommand = "remove-samples"\ndataset = "@cohort"\nsamples = "list.txt"\n'
        )
        pipeline_path.write_text(pipeline_path.read_text() + removal_step)
        prs_spark.run(executor, pipeline_path)
    else:
        prs_spark.remove_samples(executor, "out/datasets/cohort", samples="list.txt")
    assert not find_occurrences("out", WITHDRAWN_IID)

    assert {step["status"] for step in prs_spark.run(executor, pipeline_path).record["steps"]} == {"skipped"}
    cohort = prs_spark.import_genotypes(
        executor, f"batches/{WITHDRAWN_IID}_wgs.bed", out="out/datasets/cohort", append=True
    )
    assert not find_occurrences("out", WITHDRAWN_IID)
    dataset_versions = sorted(
        manifest.generation for manifest in read_manifest_history(cohort.io, cohort.location)
    )
    assert dataset_versions == list(range(1, cohort.manifest.generation + 1))


def test_remove_samples_redacts_the_names_of_directly_scored_genotype_files(executor):
    bed_path = write_bed(f"{WITHDRAWN_IID}_and_others", DOSAGES, sample_ids=IIDS)
    write_weights("unmatched.txt", make_variant_table(10, start_index=500), WEIGHTS)
    prs_spark.score(executor, bed_path, weights=["m.txt", "unmatched.txt"], out="scores")

    scores = prs_spark.remove_samples(executor, "scores", samples="list.txt")

    assert not find_occurrences("scores", WITHDRAWN_IID)
    np.testing.assert_allclose(scores.read("scores").sort("sample")["score"], WEIGHTS @ DOSAGES[:, 1:])


def test_remove_samples_redacts_the_provenance_of_a_dataset_without_samples(executor):
    with DatasetTransaction(executor, "gwas", SumstatsDataset) as transaction:
        transaction.commit(
            build=None, metadata=None, summary={}, options={"files": [f"/in/{WITHDRAWN_IID}.g.vcf"]}
        )

    sumstats = prs_spark.remove_samples(executor, "gwas", samples="list.txt")

    assert sumstats.manifest.provenance["options"] == {"files": ["/in/<withdrawn>.g.vcf"]}
    assert not find_occurrences("gwas", WITHDRAWN_IID)


def test_export_applies_withdrawals_after_the_cohort_is_moved(executor):
    def export_iids(dataset):
        prs_spark.export(executor, dataset, out="s.tsv", overwrite=True)
        return pl.read_csv("s.tsv", separator="\t")["IID"].to_list()

    prs_spark.import_genotypes(executor, write_bed("all", DOSAGES, sample_ids=IIDS), out="study/cohort")
    prs_spark.score(executor, "study/cohort", weights="m.txt", out="study/scores")
    prs_spark.remove_samples(executor, "study/cohort", samples="list.txt")

    shutil.move("study/cohort", "study/renamed")
    assert export_iids("study/scores") == IIDS[1:]
    shutil.move("study", "moved")
    assert export_iids("moved/scores") == IIDS[1:]

    shutil.move("moved/renamed", "archived")
    with pytest.raises(InputError, match=r"remove-samples .* --cohort PATH"):
        export_iids("moved/scores")
    prs_spark.remove_samples(executor, "moved/scores", cohort="archived")
    assert not find_occurrences("moved", WITHDRAWN_IID)
    assert export_iids("moved/scores") == IIDS[1:]

    shutil.rmtree("archived")
    prs_spark.remove_samples(executor, "moved/scores", detach=True)
    assert export_iids("moved/scores") == IIDS[1:]


@pytest.mark.parametrize("imports_with_fasta", [True, False])
def test_remove_samples_erases_the_private_variants_of_sequenced_samples(executor, imports_with_fasta):
    def import_samples(records_by_iid, **options):
        vcf_paths = [
            write_sequencing_vcf(Path(f"{iid}.vcf"), iid, *records) for iid, records in records_by_iid.items()
        ]
        return prs_spark.import_genotypes(
            executor,
            vcf_paths,
            fasta=fasta_path if imports_with_fasta else None,
            absent_is_reference=True,
            out="c",
            **options,
        )

    fasta_path = write_fasta(Path("ref.fa"), {"1": "A" * 900})
    records_by_pos = {pos: f"chr1 {pos} A C . . GT 0/1" for pos in (100, 200, 300, 400)}
    import_samples(
        {
            WITHDRAWN_IID: [records_by_pos[100], records_by_pos[200]],
            IIDS[1]: [records_by_pos[200], records_by_pos[400]],
        }
    )
    import_samples({IIDS[2]: [records_by_pos[200], records_by_pos[300]]}, append=True)

    cohort = prs_spark.remove_samples(executor, "c", samples=[WITHDRAWN_IID, IIDS[2]])

    assert not find_occurrences("c", WITHDRAWN_IID)
    assert not find_occurrences("c", IIDS[2])
    stored_variants = pl.concat(pl.read_parquet(path) for path in Path("c/variants").glob("part=*/*.parquet"))
    assert sorted(stored_variants["pos"].drop_nulls()) == [200, 400]
    assert stored_variants["frequency"].drop_nulls().to_list() == [0.5, 0.5]  # of the one remaining sample
    assert 1 not in cohort.read("gaps")["batch"]

    import_samples({IIDS[3]: [records_by_pos[100], records_by_pos[300], records_by_pos[400]]}, append=True)
    weight_rows = (f"1 {pos} C A {-pos}" for pos in records_by_pos)
    model_path = write_delimited(
        Path("w.txt"), "chr_name chr_position effect_allele other_allele effect_weight", *weight_rows
    )
    scores = prs_spark.score(executor, "c", weights=model_path, fasta=fasta_path, out="s")
    assert scores.read("scores").sort("sample")["score"].to_list() == [-600, -800]
    prs_spark.export(executor, "c", out="c.bed")
    np.testing.assert_array_equal(read_genotype_file("c.bed")[1], [[0, 1], [1, 0], [0, 1], [1, 1]])
