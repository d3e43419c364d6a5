"""A mutation fuzzer for the text readers. Each must return or raise InputError within `TIMEOUT_SECONDS`.

    python tests/fuzz/text.py SECONDS [SEED]

A failure prints its case number, and `--case N` runs that case alone and keeps its file.
"""

import argparse
import faulthandler
import gzip
import io
import os
import random
import re
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import polars as pl

import prs_spark
from prs_spark import InputError
from prs_spark.engine.importers.sumstats import read_gwas_rows
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.fasta import read_contigs
from prs_spark.formats.frequencies import read_frequencies
from prs_spark.formats.genotypes.bgen import read_sample_file
from prs_spark.formats.genotypes.plink import read_psam, read_pvar
from prs_spark.formats.phenotypes.reader import read_covariates, read_labels, read_traits
from prs_spark.formats.regions import read_block_boundaries, read_variant_list
from prs_spark.formats.samples import locate_samples_or_raise, read_sample_list
from prs_spark.formats.scores import read_scores
from prs_spark.formats.sites import normalise_sites
from prs_spark.formats.sumstats.effects import EffectConverter
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.weights.reader import ScoringFile
from prs_spark.pipeline.definition import read_pipeline

TIMEOUT_SECONDS = 30
SAMPLES = pl.DataFrame({"fid": "f", "iid": [f"p{index}" for index in range(1, 9)]})
SITES = normalise_sites(pl.DataFrame({"chrom": "1", "pos": ["5", "150", "250"], "effect_allele": "A"}))
MUTATION_TOKENS = [
    *("", " ", "\t", ",", ";", "|", '"', "'", "#", "##", "\n", "\r", "\r\n", "\0", "\ufeff", "=", ":", "/"),
    *("NA", ".", "-", "0", "-1", "1e999", "1e-999", "nan", "inf", "1,234", "0,5", "9" * 30, "2147483647"),
    *(
        "²",
        "٣",
        "é",
        "x^",
        "*",
        "^a$",
        "[",
        "]",
        "{",
        "}",
        "&a ",
        "*a",
        "!!int ",
        "~",
        "@",
        "\\u0000",
        "true",
    ),
    *("IID", "FID", "id", "chr", "beta", "OR", "z", "se", "N", "weight", "A1", "hm_pos", "line", "0X"),
]


def format_table(header, row_template, row_count=8):
    """Return tab-separated text from a space-separated `header` and `row_template`.

    In the template, {n} is the row number, {bit} its parity, and {sign} a minus sign in odd rows.
    """
    lines = [
        header,
        *(
            row_template.format(n=row_number, sign="-" * (row_number % 2), bit=row_number % 2)
            for row_number in range(1, row_count + 1)
        ),
    ]
    return "".join(line.replace(" ", "\t") + "\n" for line in lines if line)


def read_scoring_file(path):
    list(ScoringFile.open(path).iter_chunks())


def read_sumstats_file(path):
    file = SumstatsFile.open(path, {})
    read_gwas_rows([file], EffectConverter.from_file(file, None, None, None), None, None)


def read_metadata_file(path):
    """Read the file at `path` as the GWAS-SSF metadata of a valid summary statistics file."""
    os.replace(path, f"{path}-meta.yaml")
    Path(path).write_text(format_table("rsid ea nea beta se", "rs{n} A G {sign}0.1 0.1"))
    try:
        read_sumstats_file(path)
    finally:
        os.replace(f"{path}-meta.yaml", path)


def read_pipeline_file(path):
    read_pipeline(prs_spark.LocalExecutor(), path)


PGS_CATALOG_HEADER = (
    "rsID chr_name chr_position effect_allele other_allele effect_weight OR is_dominant hm_inferOtherAllele"
)
PHENOTYPES = format_table("FID IID y ill site", "f p{n} {sign}1.{n} {bit} s{bit}")
CASES = [
    (
        read_scoring_file,
        "#pgs_id=P\n#variants_number=8\n"
        + format_table(PGS_CATALOG_HEADER, "rs{n} 1 {n}0 A G 0.{n} 1.{n} False C/T"),
    ),
    (read_scoring_file, format_table("", "rs{n} A {sign}0.{n} 0.2")),
    (read_scoring_file, format_table("ID A1 height bmi", "1:{n}:A:G A {sign}0.{n} NA")),
    (
        read_scoring_file,
        format_table("rsID effect_allele dosage_0_weight dosage_1_weight dosage_2_weight", "rs{n} A 0 1 {n}"),
    ),
    (
        read_scoring_file,
        format_table("chrom pos sid nt1 nt2 raw_beta ldpred_beta", "chrom_1 {n} rs{n} A G 1 {sign}0.1"),
    ),
    (
        read_sumstats_file,
        format_table("chr pos ea nea beta se z p eaf n", "1 {n} A G {sign}0.1 0.1 {sign}1 0.32 0.3 900", 24),
    ),
    (
        read_sumstats_file,
        format_table("snp ea nea or ci_lower ci_upper p ncase ncontrol", "rs{n} A G 1.1 0.9 1.34 0.35 50 90"),
    ),
    (
        read_sumstats_file,
        format_table(
            "#CHROM POS ID REF ALT A1 TEST OBS_CT BETA SE P", "1 {n} . A G,T G ADD 99 4.3 0.1 1e-400"
        ),
    ),
    (
        read_sumstats_file,
        format_table(
            "CHROM GENPOS ID ALLELE0 ALLELE1 A1FREQ N BETA SE CHISQ LOG10P", "1 {n} . A G .3 900 .1 .1 1 .5"
        ),
    ),
    (
        read_sumstats_file,
        format_table("variant n_complete_samples AC ytx beta se", "1:{n}:A:G 900 300 1 {sign}0.1 0.1"),
    ),
    (
        read_sumstats_file,
        "##SAMPLE=<ID=t,TotalControls=900>\n"
        + format_table(
            "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT t", "1 {n} . A G . . RSID=r{n} ES:SE 0.1:0.1"
        ),
    ),
    (
        read_metadata_file,
        "genome_assembly: GRCh38\nsamples:\n- &a {sample_size: 900, case_count: 100}\n- *a\n",
    ),
    (lambda path: read_traits(path, ["y", "ill"], SAMPLES), PHENOTYPES),
    (lambda path: read_covariates(path, SAMPLES), PHENOTYPES),
    (lambda path: read_labels(path, "site", SAMPLES), PHENOTYPES),
    (read_scores, format_table("FID IID a a_sd b", "f p{n} {sign}0.{n} 1 {n}")),
    (read_scores, format_table("FID IID model score", "f p{n} m{bit} {sign}0.{n}")),
    (lambda path: list(read_contigs(path)), ">chr1 a\nACGT\nacgN\n>NC_000002.12\nTT\n"),
    (
        lambda path: locate_samples_or_raise(path, read_sample_list(path), SAMPLES),
        format_table("FID IID", "f p{n}"),
    ),
    (lambda path: locate_samples_or_raise(path, read_sample_list(path), SAMPLES), "p1\np2\nf p3\n"),
    (read_block_boundaries, format_table("chr start stop", "chr1 {n}00 {n}50")),
    (lambda path: SITES.filter(read_variant_list(path)), format_table("", "1:{n}")),
    (lambda path: SITES.filter(read_variant_list(path)), format_table("", "1 rs{n} 0 {n} A G")),
    (read_frequencies, format_table("#CHROM ID REF ALT ALT_FREQS", "1 rs{n} A G,T 0.{n},0.1")),
    (read_pvar, format_table("", "1 rs{n} 0 {n} A G")),
    (read_pvar, "##a=b\n" + format_table("#CHROM POS ID REF ALT", "1 {n} rs{n} A G")),
    (read_psam, format_table("", "f p{n} 0 0 1 -9")),
    (read_sample_file, format_table("ID_1 ID_2 missing sex\n0 0 0 D", "f p{n} 0 1")),
    (
        lambda path: LiftoverChain(path).lift_sites(SITES),
        "chain 9 chr1 900 + 0 110 chr1 900 + 5 105 1\n50 10 0\n50\n\n"
        "chain 9 chr1 900 + 200 300 c 900 - 0 100 2\n100\n",
    ),
    (
        read_pipeline_file,
        'folder = "out"\n[steps.g]\ncommand = "import-sumstats"\nfiles = ["a.tsv"]\ncolumn = {z = "Z"}\n'
        'n = 9\n[steps.w]\ncommand = "fit"\nsumstats = "@g"\nld = "ld"\nmethod = "ct"\n',
    ),
]


def mutate_text(text, rng):
    """Apply one random mutation to the tokens, the lines or a whole column of `text`."""
    tokens = re.findall(r"[\w.]+|\W", text) or [""]
    lines = text.splitlines(keepends=True) or [""]
    token_index = rng.randrange(len(tokens))
    line_index = rng.randrange(len(lines))
    replacement = rng.choice([rng.choice(MUTATION_TOKENS), rng.choice(tokens)])
    match rng.randrange(9):
        case 0 | 1:
            tokens[token_index] = replacement
        case 2:
            tokens[token_index] += replacement * rng.choice([1, 1, 2, 50, 5000])
        case 3:
            del tokens[token_index : token_index + rng.choice([1, 2, 10, 10_000])]
        case 4:
            tokens = [replacement if token == tokens[token_index] else token for token in tokens]
        case 5:
            lines.insert(rng.randrange(len(lines)), lines[line_index])
            return "".join(lines)
        case 6:
            return "".join(lines[:line_index] + lines[line_index + 1 :])
        case 7:
            return text.replace("\t", rng.choice(",;| "), rng.choice([-1, -1, 3, 20]))
        case 8:
            column_index = rng.randrange(10)
            field_pattern = re.compile(rf"^((?:[^\t\n]*\t){{{column_index}}})[^\t\n]*")
            return "".join(
                lines[:1]
                + [
                    field_pattern.sub(lambda regex_match: regex_match[1] + replacement, row)
                    for row in lines[1:]
                ]
            )
    return "".join(tokens)


def encode_file(text, rng):
    """Encode `text` in a random file format, and sometimes corrupt the resulting bytes."""
    stream = io.BytesIO()
    file_format = rng.choices(["plain", "gzip", "zip", "parquet", "xlsx"], [16, 1, 1, 1, 1])[0]
    rows = [line.split("\t") for line in re.sub(r"[\0\r]", "", text).split("\n")[:100]]
    if file_format == "zip":
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("a.txt"), text, zipfile.ZIP_DEFLATED)
    elif file_format == "parquet":
        header = dict(list(enumerate(rows[0]))[:100])
        columns = {
            name: [dict(enumerate(row)).get(column_index) for row in rows[1:]]
            for column_index, name in header.items()
        }
        pl.DataFrame(columns, dict.fromkeys(columns, pl.String)).write_parquet(stream)
    elif file_format == "xlsx":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row[:100])
        workbook.save(stream)
    else:
        stream.write(gzip.compress(text.encode(), mtime=0) if file_format == "gzip" else text.encode())
    data = bytearray(stream.getvalue())
    if data and rng.random() < (0.05 if file_format == "plain" else 0.4):
        offset = rng.randrange(len(data))
        data[offset : rng.choice([offset + 1, offset + 1, len(data)])] = rng.randbytes(1)
    return bytes(data)


def run_case(case_number, seed, path):
    """Write case `case_number` to `path` and read it. Return "read" or "rejected"."""
    rng = random.Random(f"{seed} {case_number}")
    read_file, text = CASES[case_number % len(CASES)]
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        text = mutate_text(text, rng)[:1_000_000]
    path.write_bytes(encode_file(text, rng))
    try:
        read_file(str(path))
    except InputError:
        return "rejected"
    return "read"


def run_fuzzer(duration_seconds, seed, directory, exit_on_timeout=False):
    """Run cases for `duration_seconds`. Return the outcome counts, and one traceback per distinct failure."""
    outcome_counts = Counter()
    failures = {}
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        case_number = outcome_counts.total()
        if exit_on_timeout:
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        try:
            outcome_counts[run_case(case_number, seed, Path(directory, "file"))] += 1
        except (Exception, pl.exceptions.PanicException) as error:
            outcome_counts["failed"] += 1
            project_frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "site-" not in frame.filename
            ]
            failure_key = (type(error), project_frames[-1].filename, project_frames[-1].lineno)
            failures.setdefault(failure_key, f"case {case_number}: {traceback.format_exc()}")
    if exit_on_timeout:
        faulthandler.cancel_dump_traceback_later()
    return outcome_counts, list(failures.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--case", type=int)
    options = parser.parse_args()
    os.environ["PRS_SPARK_PROGRESS"] = "0"
    faulthandler.enable()
    if options.case is not None:
        print(run_case(options.case, options.seed, Path(f"case-{options.case}")))
        sys.exit()
    with tempfile.TemporaryDirectory() as directory:
        outcome_counts, failures = run_fuzzer(options.seconds, options.seed, directory, exit_on_timeout=True)
    print(*failures, dict(outcome_counts), sep="\n")
    sys.exit(bool(failures))
