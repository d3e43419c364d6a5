"""Tests of `import_ld` that compare published panel layouts with the correlations they were written from."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import panel_writers
import polars as pl
import pytest
from scipy.linalg import block_diag
from support import (
    compute_marginal_effects,
    make_variant_table,
    read_genotype_file,
    simulate_linked_dosages,
    write_bed,
    write_gwas,
)

import prs_spark
from prs_spark import InputError
from prs_spark.datasets.ld_panel import assemble_triangles
from prs_spark.engine.fitting.panel import unpack_triangle
from prs_spark.formats.panels import ldpred2, open_panel
from prs_spark.methods.core.ld import project_to_psd

PANEL_SAMPLE_COUNT = 500
WRITERS_BY_LAYOUT = {
    "VIPRS": panel_writers.write_viprs_panel,
    "VIPRS zipped": partial(panel_writers.write_viprs_panel, zipped=True),
    "PRS-CS": panel_writers.write_prs_cs_panel,
    "PRS-CS multi-ancestry": partial(panel_writers.write_prs_cs_panel, is_multi_ancestry=True),
    "GCTB triangle": panel_writers.write_gctb_panel,
    "GCTB square": partial(panel_writers.write_gctb_panel, matrix_format="square"),
    "GCTB ascending": partial(panel_writers.write_gctb_panel, matrix_format="rising"),
    "GCTB descending": partial(panel_writers.write_gctb_panel, matrix_format="falling"),
    "LDpred2 upper": panel_writers.write_ldpred2_panel,
    "LDpred2 lower": partial(panel_writers.write_ldpred2_panel, triangle="L"),
}


@pytest.fixture(scope="module")
def reference():
    """Simulate 512 variants on two chromosomes, with the alleles of about half of them swapped."""
    rng = np.random.default_rng(0)
    is_swapped = rng.random(512) < 0.5
    dosages = abs(2 * is_swapped[:, None] - simulate_linked_dosages(512, 12_000))
    sites = pl.concat([make_variant_table(300, "2"), make_variant_table(212, "10", 300)]).with_columns(
        a1=np.where(is_swapped, "G", "A"),
        a2=np.where(is_swapped, "A", "G"),
        frequency=dosages[:, :PANEL_SAMPLE_COUNT].mean(axis=1) / 2,
        block=np.searchsorted([1, 256, 300], np.arange(512), "right"),
    )
    ld = np.corrcoef(dosages[:, :PANEL_SAMPLE_COUNT])
    block_indices = sites["block"].to_numpy()
    block_diagonal_ld = ld * (block_indices[:, None] == block_indices)
    return SimpleNamespace(
        is_swapped=is_swapped, dosages=dosages, sites=sites, ld=ld, block_diagonal_ld=block_diagonal_ld
    )


@pytest.fixture(scope="module")
def ld_matrix():
    """Return a positive semidefinite correlation matrix of 768 variants, with a rank below 200."""
    return np.corrcoef(simulate_linked_dosages(768, 200)).astype(np.float32)


def write_panel(layout, directory, reference):
    """Write the LD of `reference` to `directory` in `layout`, a key of `WRITERS_BY_LAYOUT`."""
    WRITERS_BY_LAYOUT[layout](directory, reference.sites, reference.ld, PANEL_SAMPLE_COUNT)


def read_ld_matrix(panel):
    """Return the block-diagonal correlation matrix `(variants, variants)` that `panel` stores."""
    block_sizes = np.bincount(panel.read("variants")["block"])
    scan, projection = panel.create_triangle_scan(np.arange(len(block_sizes)))
    triangles_by_block = dict(assemble_triangles(projection, panel.io.read(scan)))
    blocks = [
        unpack_triangle(triangles_by_block[block_index], np.arange(block_size))
        for block_index, block_size in enumerate(block_sizes)
    ]
    return block_diag(*blocks)


def truncate_to_half(path):
    """Truncate the file at `path` to half its size, rounded down to a multiple of four bytes."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 8 * 4])


def reverse_float32_values(path):
    """Reverse the order of the float32 values in the file at `path`."""
    np.fromfile(path, "f4")[::-1].tofile(path)


def replace_with_chr10_matrix(path):
    """Overwrite the LDpred2 matrix at `path` with that of chromosome 10."""
    shutil.copy(path.with_name("LD_with_blocks_chr10.rds"), path)


@pytest.mark.parametrize("layout", WRITERS_BY_LAYOUT)
def test_import_ld_stores_the_same_panel_from_every_layout(executor, reference, tmp_path, layout):
    write_panel(layout, tmp_path / "in [1]", reference)
    panel_size = PANEL_SAMPLE_COUNT if layout.startswith(("PRS", "LDpred")) else None

    panel = prs_spark.import_ld(executor, tmp_path / "in [1]", out=tmp_path / "ld", panel_size=panel_size)

    actual_variants = panel.read("variants").sort("variant")
    assert (panel.summary["layout"], panel.meta.samples) == (layout.split()[0], PANEL_SAMPLE_COUNT)
    assert panel.build == ("GRCh37" if layout.startswith(("VIPRS", "LDpred")) else None)
    columns = ["chrom", "pos", "id", "effect_allele", "other_allele", "block"]
    assert actual_variants.select(columns).rows() == reference.sites.drop("frequency").rows()
    np.testing.assert_allclose(actual_variants["frequency"], reference.sites["frequency"], atol=1e-6)
    np.testing.assert_allclose(read_ld_matrix(panel), reference.block_diagonal_ld, atol=5e-5)


def test_import_ld_splits_large_blocks_and_excludes_monomorphic_and_duplicate_variants(
    spark_backend, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr("prs_spark.engine.ld.published_panel.MAX_PREDEFINED_BLOCK_SIZE", 100)
    file_order = np.arange(512)
    file_order[[20, 21, 22]] = 22, 20, 21
    file_order[400] = 399  # a duplicate variant
    is_polymorphic = np.arange(512) != 7
    sites = reference.sites[file_order].with_columns(pl.col("frequency") * is_polymorphic)
    file_ld = reference.ld[np.ix_(file_order, file_order)]
    panel_writers.write_gctb_panel(tmp_path / "in", sites, file_ld, PANEL_SAMPLE_COUNT)

    panel = prs_spark.import_ld(spark_backend, tmp_path / "in", out=tmp_path / "ld")

    assert panel.summary["left_out"] == {"does not vary": 1, "duplicate": 1}
    assert panel.summary["largest_block"] <= 100
    retained_indices = np.delete(np.arange(512), [7, 400])
    expected_ld = reference.block_diagonal_ld[np.ix_(retained_indices, retained_indices)]
    block_indices = panel.read("variants").sort("variant")["block"].to_numpy()
    is_same_block = block_indices[:, None] == block_indices
    np.testing.assert_allclose(read_ld_matrix(panel), expected_ld * is_same_block, atol=5e-5)
    actual_links = np.concatenate(list(panel.read_links(np.unique(block_indices))))
    expected_link_count = (np.tril(expected_ld * ~is_same_block) ** 2 > 0.01).sum()
    assert len(actual_links) == expected_link_count > 0
    expected_link_r = expected_ld[actual_links["earlier"], actual_links["later"]]
    np.testing.assert_allclose(actual_links["r"], expected_link_r, atol=1e-5)


def test_fit_keeps_its_accuracy_when_the_panel_is_quantised_banded_or_low_rank(executor, reference, tmp_path):
    rng = np.random.default_rng(1)
    genetic_values = rng.normal(size=13) @ reference.dosages[5::40]
    trait = 0.4 * genetic_values / genetic_values.std() + rng.normal(size=len(genetic_values))
    beta, se = compute_marginal_effects(reference.dosages[:, PANEL_SAMPLE_COUNT:], trait[PANEL_SAMPLE_COUNT:])
    unswapped_sites = reference.sites.with_columns(a1=pl.lit("A"), a2=pl.lit("G"))
    unswapped_beta = np.where(reference.is_swapped, -beta, beta)
    gwas_path = write_gwas(tmp_path / "gwas.tsv", unswapped_sites, unswapped_beta, se, 11_500)
    sumstats = prs_spark.import_sumstats(executor, gwas_path, out=tmp_path / "gwas")

    def compute_r2_by_method(panel):
        """Return the R2 of the genetic values on the scores of `auto` and of `ridge`, fitted with `panel`."""
        r2_values = []
        for method in ("auto", "ridge"):
            weights = prs_spark.fit(
                executor, method=method, sumstats=sumstats, ld=panel, out=tmp_path / "w", overwrite=True
            )
            assert not weights.summary["problems"]
            assert not weights.summary["retried_blocks"]
            weight_rows = weights.read("weights")
            variant_indices = weight_rows["pos"].to_numpy() // 1000 - 1
            scores = weight_rows["weights"].list.first().to_numpy() @ reference.dosages[variant_indices]
            r2_values.append(np.corrcoef(scores, genetic_values)[0, 1] ** 2)
        return np.array(r2_values)

    bed_path = write_bed(tmp_path / "panel", reference.dosages[:, :PANEL_SAMPLE_COUNT], reference.sites)
    baseline_r2 = compute_r2_by_method(prs_spark.ld(executor, bed_path, out=tmp_path / "exact_ld"))
    assert baseline_r2[0] > 0.9
    sites = reference.sites.with_columns(block=pl.col("chrom").rle_id())
    lossy_writers = [
        partial(panel_writers.write_viprs_panel, dtype=np.int8, band_width=200),
        partial(panel_writers.write_gctb_panel, matrix_format="rising", retained_variance=0.995),
    ]

    for index, write_lossy_panel in enumerate(lossy_writers):
        write_lossy_panel(tmp_path / f"in{index}", sites, reference.ld, PANEL_SAMPLE_COUNT)
        panel = prs_spark.import_ld(executor, tmp_path / f"in{index}", out=tmp_path / f"ld{index}")

        assert np.linalg.eigvalsh(read_ld_matrix(panel))[0] > -0.002
        assert (compute_r2_by_method(panel) > 0.985 * baseline_r2).all()


def test_project_to_psd_leaves_a_positive_semidefinite_matrix_unchanged(ld_matrix):
    actual_matrix = ld_matrix.copy()

    project_to_psd(actual_matrix)

    assert np.array_equal(actual_matrix, ld_matrix)


def test_project_to_psd_removes_negative_eigenvalues_without_shrinking_correlations(ld_matrix):
    quantised_matrix = np.rint(ld_matrix * 127) / 127
    assert np.linalg.eigvalsh(quantised_matrix)[0] < -0.05

    project_to_psd(quantised_matrix)

    assert np.linalg.eigvalsh(quantised_matrix)[0] > -1e-4
    assert abs(quantised_matrix - ld_matrix)[np.tril_indices(768, -1)].std() < 0.002
    assert quantised_matrix.diagonal().max() < 1.01


@pytest.mark.parametrize(
    ("panel_name", "max_mean_error"), [("magenpy_zarr", 0.03), ("gctb_ldm", 1e-4), ("gctb_eigen", 0.03)]
)
def test_import_ld_of_a_public_panel_matches_the_ld_of_its_genotypes(
    executor, public, tmp_path, panel_name, max_mean_error
):
    panel_directory = public / "panels" / panel_name
    if panel_name == "gctb_eigen":
        panel_directory = shutil.copytree(
            public / "panels/gctb_ldm", tmp_path / "in", ignore=lambda *_: ["block582.ldm.bin"]
        )
    records, dosages = read_genotype_file(public / "height_chr22/eur.bed")

    panel = prs_spark.import_ld(executor, panel_directory, out=tmp_path / "ld")

    actual_variants = panel.read("variants").sort("variant")
    assert panel.meta.samples == 378
    assert actual_variants["effect_allele"].to_list() == records["alt"][:551].to_list()
    np.testing.assert_allclose(actual_variants["frequency"], dosages[:551].mean(axis=1) / 2, atol=1e-5)
    expected_ld = np.corrcoef(dosages[:551])
    index_distances = abs(np.subtract.outer(range(551), range(551)))
    strong_ld_mask = (abs(expected_ld) > 0.3) & (index_distances < 50)
    assert abs(read_ld_matrix(panel) - expected_ld)[strong_ld_mask].mean() < max_mean_error


def test_rds_sparse_matrix_reads_lower_triangular_windows_of_a_public_file(public):
    with ldpred2._RdsSparseMatrix(str(public / "panels/spMat.rds"), 401).open() as read_window:
        full_matrix = read_window(0, 401)
        submatrix = read_window(100, 300)

    assert np.count_nonzero(full_matrix) == np.count_nonzero(np.tril(full_matrix)) == 6107
    assert np.allclose(full_matrix.diagonal(), 1)
    assert np.array_equal(submatrix, full_matrix[100:300, 100:300])


@pytest.mark.parametrize(
    ("layout", "relative_path", "corrupt_file", "expected_message"),
    [
        (
            "VIPRS",
            "chr_2/matrix/data/1",
            truncate_to_half,
            r"chr_2 is inconsistent with its panel: it is incomplete or corrupt",
        ),
        ("VIPRS", "chr_2/matrix/data/1", Path.unlink, r"matrix/data/1 is missing"),
        ("VIPRS zipped", "chr_10.zip", truncate_to_half, r"chr_10.zip is inconsistent"),
        (
            "PRS-CS",
            "ldblk_1kg_afr/ldblk_1kg_chr2.hdf5",
            truncate_to_half,
            r"chr2.hdf5 is truncated or corrupt",
        ),
        ("PRS-CS", "ldblk_1kg_afr/ldblk_1kg_chr2.hdf5", Path.unlink, r"no file for its chromosome 2"),
        ("PRS-CS", "ldblk_1kg_afr/snpinfo_1kg_hm3", Path.unlink, r"lacks snpinfo_1kg_hm3"),
        (
            "GCTB triangle",
            "block8.ldm.bin",
            truncate_to_half,
            r"block8.ldm.bin is inconsistent with its panel: it has [\d,]+ bytes",
        ),
        ("GCTB triangle", "block8.ldm.bin", reverse_float32_values, "not correlations"),
        ("GCTB ascending", "block9.eigen.bin", Path.unlink, r"neither block9.eigen.bin nor"),
        (
            "LDpred2 upper",
            "ldref/LD_with_blocks_chr2.rds",
            truncate_to_half,
            r"chr2.rds is truncated or corrupt",
        ),
        (
            "LDpred2 upper",
            "ldref/LD_with_blocks_chr2.rds",
            replace_with_chr10_matrix,
            r"it has 212 rows, and the map 300",
        ),
    ],
)
def test_import_ld_names_the_file_and_writes_nothing_when_the_panel_is_corrupt(
    executor, reference, tmp_path, layout, relative_path, corrupt_file, expected_message
):
    write_panel(layout, tmp_path / "in", reference)
    corrupt_file(tmp_path / "in" / relative_path)

    with pytest.raises(InputError, match=expected_message):
        prs_spark.import_ld(executor, tmp_path / "in", out=tmp_path / "ld", panel_size=PANEL_SAMPLE_COUNT)

    assert not (tmp_path / "ld").exists()


@pytest.fixture
def pipeline_path(reference, tmp_path):
    """Write a GCTB panel and a pipeline that imports it."""
    write_panel("GCTB triangle", tmp_path / "in", reference)
    path = tmp_path / "p.toml"
    path.write_text('folder = "results"\n[steps.ld]\ncommand = "import-ld"\nfolder = "in"\n')
    return path


def test_dry_run_estimates_the_size_of_an_imported_panel(executor, pipeline_path):
    (step,) = prs_spark.run(executor, pipeline_path, dry_run=True).record["steps"]

    assert step["gigabytes"] > 0


def test_pipeline_skips_import_ld_when_rerun(executor, pipeline_path):
    actual_statuses = [prs_spark.run(executor, pipeline_path).record["steps"][0]["status"] for _ in range(2)]

    assert actual_statuses == ["done", "skipped"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({}, "Give --panel-size"), ({"panel_size": 500, "build": "hg38"}, "is on GRCh37")],
)
def test_import_ld_rejects_a_missing_panel_size_or_a_conflicting_build(
    executor, reference, tmp_path, options, expected_message
):
    write_panel("LDpred2 upper", tmp_path / "in", reference)

    with pytest.raises(InputError, match=expected_message):
        prs_spark.import_ld(executor, tmp_path / "in", out=tmp_path / "ld", **options)


def test_fit_rejects_a_panel_that_was_not_imported(executor, reference, tmp_path):
    write_panel("LDpred2 upper", tmp_path / "in", reference)
    gwas_path = write_gwas(
        tmp_path / "gwas.tsv", reference.sites, np.full(512, 0.01), np.full(512, 0.02), 5000
    )

    with pytest.raises(InputError, match="run `import-ld`"):
        prs_spark.fit(executor, sumstats=gwas_path, ld=tmp_path / "in", out=tmp_path / "w")


def test_open_panel_rejects_a_directory_with_two_panels(reference, tmp_path):
    write_panel("LDpred2 upper", tmp_path / "in", reference)
    write_panel("GCTB triangle", tmp_path / "in/other", reference)

    with pytest.raises(InputError, match="contains 2 panels"):
        open_panel(str(tmp_path / "in"))


def test_open_panel_rejects_an_empty_directory(tmp_path):
    with pytest.raises(InputError, match="contains no LD panel"):
        open_panel(str(tmp_path))
