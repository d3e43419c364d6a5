"""Tests that each documented input type gives one result through the CLI, Python and a pipeline.

An extended run, with PRS_SPARK_PROPERTY_CASES=100, covers every GWAS dialect, and every table in every
format.
"""

import gzip
import json
import zipfile
import zlib
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cyvcf2
import numpy as np
import openpyxl
import panel_writers
import pgenlib
import polars as pl
import pyarrow as pa
import pytest
import sequence_support
from bgen import BgenWriter
from dialect_writers import COLUMNS_BY_DIALECT, simulate_gwas, write_dialect
from genotype_support import format_gt_calls
from representation_support import get_case_count
from support import (
    compute_marginal_effects,
    simulate_dosages,
    write_bed,
    write_delimited,
    write_gwas,
    write_vcf,
    write_weights,
)

import prs_spark
from prs_spark import cli
from prs_spark.runtime.local_executor import LocalExecutor

RNG = np.random.default_rng(0)
GENOME = sequence_support.simulate_reference_genome(RNG)
VARIANTS = sequence_support.simulate_snps(RNG, GENOME, 200).filter(
    ~pl.concat_str("a1", "a2").is_in(["AT", "TA", "CG", "GC"])
)
DOSAGES = simulate_dosages(RNG, len(VARIANTS), 120)
WEIGHTS = RNG.normal(size=len(VARIANTS))
SAMPLE_IDS = [f"s{index}" for index in range(DOSAGES.shape[1])]
AGES = RNG.uniform(40, 60, len(SAMPLE_IDS)).round(2)
TRAIT = (DOSAGES[0] + AGES / 10 + RNG.normal(size=len(SAMPLE_IDS))).round(6)


@pytest.fixture(scope="module")
def cohort(executor, tmp_path_factory):
    """Import `DOSAGES`, and return the path of the cohort dataset."""
    directory = tmp_path_factory.mktemp("cohort")
    bed_path = write_bed(directory / "all", DOSAGES, VARIANTS)
    return prs_spark.import_genotypes(executor, bed_path, out=directory / "cohort").path


@pytest.fixture(scope="module")
def weights(executor, tmp_path_factory):
    """Import `WEIGHTS`, and return the path of the weights dataset."""
    directory = tmp_path_factory.mktemp("weights")
    scoring_file = write_weights(directory / "m.txt", VARIANTS, WEIGHTS)
    return prs_spark.import_weights(executor, scoring_file, out=directory / "weights").path


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run the test in its temporary directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)


def format_arguments(options):
    """Yield the command-line arguments that are equivalent to the keyword arguments `options`."""
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            yield from map(str, value)
        elif value is not True:
            yield str(value)


@pytest.fixture
def run_interfaces(executor):
    """Return a function that runs a command through the CLI, Python and a pipeline."""

    def run_and_compare(command, table=None, executor=executor, **options):
        """Return the result of `command`, having asserted that all three interfaces give it.

        The first of `options` is positional, except in `fit`. The result is a TSV file, or `table` of a
        dataset.
        """
        positional_arguments = [] if command == "fit" else [next(iter(options.values()))]
        keyword_arguments = dict(list(options.items())[len(positional_arguments) :])
        suffix = "" if table else ".tsv"
        output_paths = [f"{command}_{interface}{suffix}" for interface in ("cli", "python", "pipeline")]

        arguments = [*np.ravel(positional_arguments).tolist(), *format_arguments(keyword_arguments)]
        executor_name = "local" if isinstance(executor, LocalExecutor) else "spark"
        cli.main([command, *arguments, "--out", output_paths[0], "--executor", executor_name])
        getattr(prs_spark, command.replace("-", "_"))(
            executor, *positional_arguments, **keyword_arguments, out=output_paths[1]
        )
        step = {"command": command, **options, "out": output_paths[2]}
        step_lines = [f"{name} = {json.dumps(value)}" for name, value in step.items()]
        Path("pipeline.toml").write_text("\n".join(['folder = "runs"', "[steps.step]", *step_lines]))
        assert prs_spark.run(executor, "pipeline.toml").record["status"] == "done"

        results = [
            prs_spark.info(executor, output_path).read(table).drop("part", strict=False)
            if table
            else pl.read_csv(output_path, separator="\t", comment_prefix="#")
            for output_path in output_paths
        ]
        cli_result, python_result, pipeline_result = results
        assert cli_result.equals(python_result)
        assert cli_result.equals(pipeline_result)
        return cli_result

    return run_and_compare


def assert_scores(actual_table, expected_scores):
    """Assert that `actual_table` has the `expected_scores` `(models, samples)` of the first `SAMPLE_IDS`."""
    actual_table = actual_table.sort(pl.col("IID").str.slice(1).cast(int))
    assert actual_table["IID"].to_list() == SAMPLE_IDS[: len(expected_scores[0])]
    np.testing.assert_allclose(actual_table[:, 2:].to_numpy().T, expected_scores, atol=1e-5)


def write_zstd(text, path):
    """Write `text` to `path` with Zstandard compression."""
    Path(path).write_bytes(pa.compress(text.encode(), "zstd", asbytes=True))


def write_pgen(is_compressed=False):
    """Write a PLINK 2 fileset, with a .pvar.zst if `is_compressed`, and return the options that read it."""
    with pgenlib.PgenWriter(b"g.pgen", len(SAMPLE_IDS), len(VARIANTS), False) as writer:
        writer.append_biallelic_batch(DOSAGES.astype(np.int8))
    pvar = VARIANTS.select(**{"#CHROM": "chrom"}, POS="pos", ID="id", REF="a2", ALT="a1")
    if is_compressed:
        write_zstd(pvar.write_csv(separator="\t"), "g.pvar.zst")
    else:
        pvar.write_csv("g.pvar", separator="\t")
    write_delimited(Path("g.psam"), "#IID", *SAMPLE_IDS)
    return {"cohort": "g.pgen"}


def write_beds_with_one_fam():
    """Write a .bed file per chromosome and a shared .fam file, and return the options that read them."""
    paths = [
        write_bed(f"chr{chrom}", DOSAGES[VARIANTS["chrom"].to_numpy() == chrom], VARIANTS.filter(chrom=chrom))
        for chrom in "12"
    ]
    Path("chr1.fam").rename("all.fam")
    Path("chr2.fam").unlink()
    return {"cohort": paths, "sample": "all.fam"}


def write_bgen(layout, compression, sample_path=None, is_phased=False):
    """Write a BGEN file, and return the options that read it. Without `sample_path`, it embeds the IDs."""
    probabilities = np.eye(3)[DOSAGES.astype(int)]
    if is_phased:
        probabilities = np.array([[1.0, 0, 1, 0], [0, 1, 1, 0], [0, 1, 0, 1]])[DOSAGES.astype(int)]
    if sample_path:
        write_delimited(
            Path(sample_path), "ID_1 ID_2 missing", "0 0 0", *(f"{iid} {iid} 0" for iid in SAMPLE_IDS)
        )
    embedded_ids = None if sample_path else SAMPLE_IDS
    with BgenWriter("g.bgen", len(SAMPLE_IDS), embedded_ids, compression, layout) as writer:
        for (chrom, pos, rsid, alt, ref), values in zip(VARIANTS.rows(), probabilities, strict=True):
            writer.add_variant(rsid, rsid, chrom, pos, [ref, alt], values, phased=is_phased)
    return {"cohort": "g.bgen"} | ({} if sample_path in (None, "g.sample") else {"sample": sample_path})


def write_joint_vcf(field, calls, path="g.vcf"):
    """Write `calls` `(variants, samples)` as the FORMAT key `field`, and return the options that read it."""
    records = [
        f"{chrom} {pos} {rsid} {ref} {alt} {field} {' '.join(row)}"
        for (chrom, pos, rsid, alt, ref), row in zip(VARIANTS.rows(), calls, strict=True)
    ]
    write_vcf(Path("g.vcf"), " ".join(SAMPLE_IDS), *records)
    if field == "HDS":  # `write_vcf` does not declare it
        declaration = '##FORMAT=<ID=HDS,Number=.,Type=Float,Description="">'
        Path("g.vcf").write_text(Path("g.vcf").read_text().replace("#CHROM", f"{declaration}\n#CHROM"))
    if path != "g.vcf":
        source = cyvcf2.VCF("g.vcf")
        writer = cyvcf2.Writer(path, source)
        for record in source:
            writer.write_record(record)
        writer.close()
    return {"cohort": path}


def write_merged_vcf():
    """Write a VCF whose homozygous REF calls are missing, and return the options that read it."""
    options = write_joint_vcf("GT", format_gt_calls(np.where(DOSAGES == 0, np.nan, DOSAGES)))
    fasta_path = Path(sequence_support.write_fasta(Path("r.fa"), GENOME))
    Path("r.fa.gz").write_bytes(gzip.compress(fasta_path.read_bytes()))
    return options | {"absent_is_reference": True, "fasta": "r.fa.gz"}


def write_single_sample_vcfs(vcf_type, **options):
    """Write a VCF for each of the first three samples, and return the options that read them."""
    paths = [
        sequence_support.write_single_sample_vcf(Path(f"{iid}.vcf"), vcf_type, iid, GENOME, VARIANTS, dosages)
        for iid, dosages in zip(SAMPLE_IDS[:3], DOSAGES.T, strict=False)
    ]
    return {"cohort": paths, "fasta": sequence_support.write_fasta(Path("r.fa"), GENOME), **options}


GENOTYPE_WRITERS = {
    "bed": lambda: {"cohort": write_bed("g", DOSAGES, VARIANTS)},
    "pgen": write_pgen,
    "pgen with .pvar.zst": partial(write_pgen, is_compressed=True),
    "beds with --sample": write_beds_with_one_fam,
    "BGEN 1.1 with .sample": partial(write_bgen, 1, "zlib", "g.sample"),
    "phased BGEN 1.2 with --sample": partial(write_bgen, 2, "zlib", "other.sample", is_phased=True),
    "BGEN 1.3": partial(write_bgen, 2, "zstd"),
    "bgzipped VCF with GP": partial(
        write_joint_vcf, "GP", np.array(["1,0,0", "0,1,0", "0,0,1"])[DOSAGES.astype(int)], "g.vcf.gz"
    ),
    "BCF with GT": partial(write_joint_vcf, "GT", format_gt_calls(DOSAGES), "g.bcf"),
    "merged VCF": write_merged_vcf,
    "gVCFs": partial(write_single_sample_vcfs, "gvcf"),
    "variant-only VCFs": partial(write_single_sample_vcfs, "variants", absent_is_reference=True),
    # Only in an extended run, since these use the same readers as others.
    "BGEN 1.1": partial(write_bgen, 1, "zlib"),
    "VCF with HDS": partial(write_joint_vcf, "HDS", np.array(["0,0", "1,0", "1,1"])[DOSAGES.astype(int)]),
    "VCF with DS": partial(write_joint_vcf, "DS", DOSAGES.astype(str)),
    "all-sites VCFs": partial(write_single_sample_vcfs, "all"),
}


@pytest.mark.parametrize("genotype_format", list(GENOTYPE_WRITERS)[: get_case_count(12)])
def test_score_reads_every_genotype_format(run_interfaces, weights, genotype_format):
    options = GENOTYPE_WRITERS[genotype_format]()

    actual_scores = run_interfaces("score", **options, weights=weights)

    sample_count = 3 if genotype_format.endswith("VCFs") else None
    assert_scores(actual_scores, [WEIGHTS @ DOSAGES[:, :sample_count]])


def test_score_reads_a_delta_table_in_the_glow_schema(run_interfaces, spark, weights):
    """Long genotype tables are covered in `test_input_forms`."""
    genotypes = [
        [
            {"sampleId": f"s{index}", "calls": [int(dosage > 1), int(dosage > 0)]}
            for index, dosage in enumerate(variant_dosages)
        ]
        for variant_dosages in DOSAGES[:, :8]
    ]
    VARIANTS.select(
        contigName="chrom",
        start=pl.col("pos") - 1,
        referenceAllele="a2",
        alternateAlleles=pl.concat_list("a1"),
        genotypes=pl.Series(genotypes),
    ).write_delta("genotypes")

    actual_scores = run_interfaces("score", executor=spark, cohort="genotypes", weights=weights)

    assert_scores(actual_scores, [WEIGHTS @ DOSAGES[:, :8]])


# By file name: each column as HEADER=field, or only its field in a file without a header.
SCORING_LAYOUTS = {
    "catalog.txt": "rsID=id effect_allele=a1 other_allele=a2 effect_weight=weight",
    "harmonised.txt": "effect_allele=a1 other_allele=a2 effect_weight=weight hm_chr=chrom hm_pos=pos",
    "plink2.score": "ID=id A1=a1 height=weight bmi=weight",
    "plink2_headerless.score": "id a1 weight",
    "prscs_pst_eff_a1_b0.5_phiauto_chr1.txt": "chrom id pos a1 a2 weight",
    "gctb.snpRes": "Name=id Chrom=chrom Position=pos A1=a1 A2=a2 A1Effect=weight",
    "ldpred.txt": "chrom=chrom pos=pos sid=id nt1=a1 nt2=a2 ldpred_beta=weight",
    "bolt.txt": "SNP=id CHR=chrom BP=pos ALLELE1=a1 ALLELE0=a2 BETA=weight",
}


def test_score_reads_every_scoring_file_layout(run_interfaces, cohort):
    fields = VARIANTS.with_columns(weight=WEIGHTS)
    for path, layout in SCORING_LAYOUTS.items():
        columns = {column.split("=")[0]: column.split("=")[-1] for column in layout.split()}
        fields.select(**columns).write_csv(path, separator="\t", include_header="=" in layout)
    single_model = pl.read_csv("catalog.txt", separator="\t")
    pl.concat(single_model.with_columns(pgs_id=pl.lit(name)) for name in ("PGS1", "PGS2")).write_csv(
        "long.csv"
    )

    actual_scores = run_interfaces("score", cohort=cohort, weights=[*SCORING_LAYOUTS, "long.csv"])

    assert_scores(actual_scores, [WEIGHTS @ DOSAGES] * (len(SCORING_LAYOUTS) + 3))


@pytest.mark.parametrize(
    "dialect", list(dict.fromkeys(["BOLT-LMM", "GWAS-VCF", *COLUMNS_BY_DIALECT]))[: get_case_count(2)]
)
def test_import_sumstats_reads_every_gwas_dialect(run_interfaces, dialect):
    rng = np.random.default_rng(1)
    expected_gwas = simulate_gwas(rng)
    path, options = write_dialect(Path(), dialect, expected_gwas, rng)

    actual_variants = run_interfaces("import-sumstats", "variants", files=str(path), **options)

    actual_variants = actual_variants.sort("pos", pl.col("id").str.extract(r"^rs(\d+)$").cast(int))
    signs = np.where(actual_variants["effect_allele"] == "A", 1, -1)
    np.testing.assert_allclose(
        signs * actual_variants["z"], expected_gwas["beta"] / expected_gwas["se"], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("write_panel", "options"),
    [
        pytest.param(panel_writers.write_viprs_panel, {}, id="VIPRS"),
        pytest.param(panel_writers.write_prs_cs_panel, {"panel_size": 120}, id="PRS-CS"),
        pytest.param(
            partial(panel_writers.write_prs_cs_panel, is_multi_ancestry=True),
            {"panel_size": 120},
            id="PRS-CSx",
        ),
        pytest.param(panel_writers.write_gctb_panel, {}, id="GCTB"),
        pytest.param(panel_writers.write_ldpred2_panel, {"panel_size": 120}, id="LDpred2"),
    ],
)
def test_import_ld_reads_every_panel_layout(run_interfaces, write_panel, options):
    sites = VARIANTS.with_columns(frequency=DOSAGES.mean(axis=1) / 2, block=pl.col("chrom").cast(int) - 1)
    write_panel(Path("panel"), sites, np.corrcoef(DOSAGES), len(SAMPLE_IDS))

    actual_variants = run_interfaces("import-ld", "variants", folder="panel", **options).sort("variant")

    assert actual_variants["id", "effect_allele", "block"].rows() == sites["id", "a1", "block"].rows()


def test_importers_lift_positions_with_a_chain_file(run_interfaces):
    chains = "".join(
        f"chain 1 chr{chrom} 40000 + 0 30000 chr{chrom} 40000 + 7 30007 {chrom}\n30000\n\n"
        for chrom in (1, 2)
    )
    Path("hg19ToHg38.over.chain.gz").write_bytes(gzip.compress(chains.encode()))
    options = {"chain": "hg19ToHg38.over.chain.gz", "build": "GRCh37"}

    weights = run_interfaces("import-weights", files=write_weights("m.txt", VARIANTS, WEIGHTS), **options)
    gwas = run_interfaces(
        "import-sumstats", files=write_gwas("g.tsv", VARIANTS, WEIGHTS, 1.0, 900), **options
    )

    for actual_positions in (weights["chr_position"], gwas["base_pair_location"]):
        assert actual_positions.to_list() == (VARIANTS["pos"] + 7).to_list()


def write_workbook(frame, path):
    """Write `frame` to `path` as an Excel workbook."""
    workbook = openpyxl.Workbook()
    for row in [frame.columns, *frame.rows()]:
        workbook.active.append(row)
    workbook.save(path)


def write_zip(frame, path):
    """Write `frame` to `path` as a ZIP archive of one TSV file."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.tsv", frame.write_csv(separator="\t"))


def write_multimember_gzip(frame, path):
    """Write `frame` as a gzip file of several members, of which the last is empty, as bgzip does."""
    text = frame.write_csv(separator="\t").encode()
    Path(path).write_bytes(b"".join(map(gzip.compress, [text[:50], text[50:], b""])))


def write_parquet_directory(frame, path):
    """Write `frame` to the directory `path` as Parquet files that are named as Spark names them."""
    Path(path).mkdir()
    for index, chunk in enumerate(frame.iter_slices(70)):
        chunk.write_parquet(f"{path}/part-{index:05}.snappy.parquet")


TABLE_WRITERS = {
    "tsv": partial(pl.DataFrame.write_csv, separator="\t"),
    "csv.gz": lambda frame, path: Path(path).write_bytes(gzip.compress(frame.write_csv().encode())),
    "xlsx": write_workbook,
    "parquet": pl.DataFrame.write_parquet,
    "zip": write_zip,
    "csv.zst": lambda frame, path: write_zstd(frame.write_csv(), path),
    "tsv.bgz": write_multimember_gzip,
    "delta": pl.DataFrame.write_delta,
    "spark": write_parquet_directory,
}


def test_score_reads_weights_from_every_table_format_and_from_a_directory(run_interfaces, cohort):
    model = VARIANTS.select(rsID="id", effect_allele="a1", other_allele="a2", effect_weight=WEIGHTS)
    paths = [f"m{index}.{suffix}" for index, suffix in enumerate(TABLE_WRITERS)]
    for path, write_model in zip(paths, TABLE_WRITERS.values(), strict=True):
        write_model(model, path)
    Path("catalog").mkdir()
    for name in ("PGS1", "PGS2"):
        write_multimember_gzip(model, f"catalog/{name}.txt.gz")

    actual_scores = run_interfaces("score", cohort=cohort, weights=[*paths, "catalog"])

    assert_scores(actual_scores, [WEIGHTS @ DOSAGES] * (len(paths) + 2))


@pytest.fixture(params=range(min(get_case_count(1), len(TABLE_WRITERS))))
def write_table(request):
    """Return a function that writes each table in the next format of `TABLE_WRITERS`.

    An extended run repeats the test once for each starting format.
    """
    first_index = request.param + zlib.crc32(request.node.originalname.encode()) % len(TABLE_WRITERS)
    suffixes = islice(cycle(TABLE_WRITERS), first_index, None)

    def write_columns(name, **columns):
        suffix = next(suffixes)
        TABLE_WRITERS[suffix](pl.DataFrame(columns), f"{name}.{suffix}")
        return f"{name}.{suffix}"

    return write_columns


def test_gwas_reads_phenotype_covariate_keep_and_extract_tables(run_interfaces, write_table, cohort):
    actual_gwas = run_interfaces(
        "gwas",
        cohort=cohort,
        pheno=write_table("pheno", IID=SAMPLE_IDS, height=TRAIT),
        trait="height",
        covar=write_table("covar", FID=SAMPLE_IDS, IID=SAMPLE_IDS, age=AGES),
        keep=write_table("keep", IID=SAMPLE_IDS[:100]),
        extract=write_table("extract", SNP=VARIANTS["id"][:2]),
    )

    design_matrices = [np.column_stack([dosages, AGES, np.ones_like(AGES)])[:100] for dosages in DOSAGES[:2]]
    expected_beta = [np.linalg.lstsq(design_matrix, TRAIT[:100])[0][0] for design_matrix in design_matrices]
    np.testing.assert_allclose(actual_gwas["beta"], expected_beta, rtol=1e-4)


def test_score_reads_weight_and_frequency_tables(run_interfaces, write_table):
    dosages = DOSAGES.copy()
    dosages[0, 0] = np.nan
    _, _, rsids, alt, ref = VARIANTS

    actual_scores = run_interfaces(
        "score",
        cohort=write_bed("g", dosages, VARIANTS),
        weights=write_table("m", rsID=rsids, effect_allele=alt, other_allele=ref, effect_weight=WEIGHTS),
        frequencies=write_table("frequencies", ID=rsids, REF=ref, ALT=alt, ALT_FREQS=0.25),
    )

    assert_scores(actual_scores, [WEIGHTS @ np.nan_to_num(dosages, nan=0.5)])


def test_ancestry_reads_a_label_table(run_interfaces, write_table):
    labels = np.repeat(["AFR", "EUR"], 60)
    rng = np.random.default_rng(2)
    dosages = rng.binomial(2, rng.uniform(0.1, 0.9, (len(VARIANTS), 2)).repeat(60, axis=1))
    bed_path = write_bed("g", dosages, VARIANTS)
    labels_path = write_table("labels", IID=SAMPLE_IDS, population=labels)

    actual_ancestry = run_interfaces(
        "ancestry", cohort=bed_path, reference=bed_path, labels=labels_path, pcs=2
    )

    assert actual_ancestry["nearest"].to_list() == labels.tolist()


def test_risk_reads_score_incidence_and_phenotype_tables(run_interfaces, write_table):
    actual_risks = run_interfaces(
        "risk",
        scores=write_table("scores", IID=SAMPLE_IDS, model="m", z=np.linspace(-2, 2, len(SAMPLE_IDS))),
        incidence=write_table("incidence", age=[40, 60, 80], incidence_rate=0.01, mortality=0.0),
        hazard_ratio=1.000001,
        pheno=write_table("pheno", IID=SAMPLE_IDS, age=AGES),
        age="age",
    )

    np.testing.assert_allclose(actual_risks["risk"], -np.expm1(-0.01 * (90 - AGES)), rtol=1e-3)


def test_ld_reads_a_block_table(run_interfaces, write_table, cohort):
    blocks_path = write_table("blocks", chr=[1, 1, 2], start=[0, 15_000, 0], stop=[15_000, 30_000, 30_000])

    actual_variants = run_interfaces("ld", "variants", cohort=cohort, blocks=blocks_path).sort("variant")

    expected_blocks = np.where(actual_variants["chrom"] == "2", 2, actual_variants["pos"] >= 15_000)
    assert actual_variants["block"].to_list() == expected_blocks.tolist()


def test_fit_reads_a_sumstats_table_and_every_annotation_format(run_interfaces, write_table, cohort):
    beta, se = compute_marginal_effects(DOSAGES, WEIGHTS @ DOSAGES)
    _, _, rsids, alt, ref = VARIANTS
    Path("exons.bed").write_text("#genome_build=GRCh38\nchr1\t0\t15000\n")
    annotation_values = np.random.default_rng(3).integers(0, 2, (3, len(rsids)))
    sites = VARIANTS.select(CHR="chrom", SNP="id", CM=0, BP="pos", A1="a1", A2="a2")
    write_multimember_gzip(pl.DataFrame({"thin": annotation_values[0]}), "thin.annot.gz")
    sites.write_csv("thin.bim", separator="\t", include_header=False)
    Path("baseline").mkdir()
    write_multimember_gzip(
        sites.drop("A1", "A2").with_columns(ldsc=annotation_values[1]), "baseline/ldsc.annot.gz"
    )
    sites.drop("CM").with_columns(polyfun=annotation_values[2]).write_parquet(
        "baseline/polyfun.annot.parquet"
    )
    table_path = write_table("annotations", SNP=rsids, coding=np.arange(len(rsids)) % 2)

    enrichment = run_interfaces(
        "fit",
        "enrichment",
        method="sbayesrc",
        name="model",
        sumstats=write_table(
            "gwas", rsid=rsids, EA=alt, NEA=ref, beta=beta / 3, se=se / 10, n=100 * len(SAMPLE_IDS)
        ),
        ld=cohort,
        annotations=[table_path, "exons.bed", "thin.annot.gz", "thin.bim", "baseline"],
    )

    assert sorted(enrichment["annotation"]) == ["coding", "exons", "ldsc", "polyfun", "thin"]
    binary_enrichment = enrichment.filter(pl.col("annotation").is_in(["thin", "ldsc", "polyfun"]))
    expected_fractions = dict(zip(["thin", "ldsc", "polyfun"], annotation_values.mean(axis=1), strict=True))
    assert dict(binary_enrichment["annotation", "share"].rows()) == pytest.approx(expected_fractions)


def test_ld_reads_a_bim_as_extract_and_a_headerless_list_as_keep(run_interfaces, cohort):
    write_bed("subset", DOSAGES[:5], VARIANTS[:5])
    write_delimited(Path("keep.txt"), *SAMPLE_IDS[:60])

    actual_variants = run_interfaces("ld", "variants", cohort=cohort, extract="subset.bim", keep="keep.txt")

    np.testing.assert_allclose(
        actual_variants.sort("variant")["frequency"], DOSAGES[:5, :60].mean(axis=1) / 2, rtol=1e-6
    )


def test_qc_reads_an_ancestry_group_table(run_interfaces, write_table, cohort):
    groups = ["AFR", "EUR"] * 60
    groups_path = write_table("groups", IID=SAMPLE_IDS, group=groups)

    actual_samples = run_interfaces("qc", "samples", cohort=cohort, ancestry=groups_path)

    assert actual_samples.sort("sample")["group"].to_list() == groups


def test_import_genotypes_reads_a_sex_table(run_interfaces, write_table):
    sex_path = write_table("sexes", IID=SAMPLE_IDS, sex=["female", "male"] * 60)

    actual_samples = run_interfaces(
        "import-genotypes", "samples", files=write_bed("g", DOSAGES, VARIANTS), sex=sex_path
    )

    assert actual_samples.sort("sample")["sex"].to_list() == [2, 1] * 60
