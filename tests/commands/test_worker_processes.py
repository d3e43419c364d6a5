"""Tests that large stages that hold the GIL run in worker processes, with unchanged results."""

import logging
from pathlib import Path

import numpy as np
import panel_writers
import pytest
from genotype_support import build_vcf_records, format_gt_calls, write_vcf_records
from support import make_variant_table, read_cohort_dosages, simulate_linked_dosages, write_bed, write_weights

import prs_spark
from prs_spark.datasets.ld_panel import assemble_triangles
from prs_spark.engine.fitting.panel import unpack_triangle

DOSAGES = simulate_linked_dosages(40, 60)


class RecordingExecutor(prs_spark.LocalExecutor):
    """A local executor that counts the stages that it runs in worker processes."""

    def __init__(self):
        super().__init__(cores=2)
        self.process_stage_count = 0

    def run_tasks(self, task_graph, consume_items):
        self.process_stage_count += task_graph.uses_processes
        return super().run_tasks(task_graph, consume_items)


@pytest.fixture
def recording_executor(monkeypatch, tmp_path):
    """Return a `RecordingExecutor` with the default pool selection, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PRS_SPARK_POOL", raising=False)
    return RecordingExecutor()


@pytest.mark.parametrize(("is_large", "expected_stage_count"), [(False, 0), (True, 2)])
def test_import_genotypes_lists_and_decodes_vcfs_in_processes_when_large(
    recording_executor, monkeypatch, caplog, is_large, expected_stage_count
):
    if is_large:
        monkeypatch.setattr("prs_spark.engine.importers.listing._MIN_GENOTYPES_FOR_PROCESSES", 0)
    vcf_paths = [
        write_vcf_records(Path(f"chr{chrom}.vcf"), build_vcf_records("GT", format_gt_calls(dosages), chrom))
        for chrom, dosages in zip("12", np.split(DOSAGES, 2), strict=True)
    ]

    with caplog.at_level(logging.INFO, "prs_spark"):
        cohort = prs_spark.import_genotypes(recording_executor, vcf_paths, out="cohort")

    assert recording_executor.process_stage_count == expected_stage_count
    assert "Listing the variants of 2 files in 2 tasks" in caplog.messages
    np.testing.assert_array_equal(read_cohort_dosages(cohort), DOSAGES)


@pytest.mark.parametrize(("is_large", "expected_stage_count"), [(False, 0), (True, 1)])
def test_import_ld_reads_a_panel_in_processes_when_large(
    recording_executor, monkeypatch, is_large, expected_stage_count
):
    if is_large:
        monkeypatch.setattr("prs_spark.engine.ld.published_panel._MIN_VALUES_FOR_PROCESSES", 0)
    sites = make_variant_table(40).with_columns(block=np.arange(40) // 20, frequency=DOSAGES.mean(axis=1) / 2)
    panel_writers.write_gctb_panel(Path("panel"), sites, np.corrcoef(DOSAGES), 60)

    panel = prs_spark.import_ld(recording_executor, "panel", out="ld")

    assert recording_executor.process_stage_count == expected_stage_count
    scan, projection = panel.create_triangle_scan(np.arange(2))
    triangles = dict(assemble_triangles(projection, panel.io.read(scan)))
    for block_index, dosages in enumerate(np.split(DOSAGES, 2)):
        np.testing.assert_allclose(
            unpack_triangle(triangles[block_index], np.arange(20)), np.corrcoef(dosages), atol=1e-3
        )


@pytest.mark.parametrize(("is_large", "expected_stage_count"), [(False, 0), (True, 1)])
def test_score_sums_small_shards_in_processes_when_they_are_many(
    recording_executor, monkeypatch, small_shards, is_large, expected_stage_count
):
    monkeypatch.setattr("prs_spark.planning.rates.TASK_SECONDS", 1e-15)
    if is_large:
        monkeypatch.setattr("prs_spark.engine.scoring.summation._MIN_PROCESS_CELLS", 0)
    weights = np.linspace(0.1, 1, 40)
    write_weights(Path("model.txt"), make_variant_table(40), weights)
    write_bed(Path("cohort"), DOSAGES)

    scores = prs_spark.score(recording_executor, "cohort.bed", weights="model.txt", out="scores")

    assert recording_executor.process_stage_count == expected_stage_count
    np.testing.assert_allclose(scores.read("scores").sort("sample")["score"], weights @ DOSAGES, rtol=1e-5)
