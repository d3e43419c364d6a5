"""A mutation fuzzer for the genotype readers. Any exception other than InputError is a failure.

    python tests/fuzz/genotypes.py --seconds 600 --formats vcf

A case depends only on its seed, so `--seed N --cases 1` reproduces it. A crash or a hang ends the run with
a stack trace, and `--verbose` prints each case before it is read.
"""

import argparse
import faulthandler
import gzip
import itertools
import logging
import random
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
from bgen import BgenWriter

sys.path.insert(0, str(Path(__file__).parents[1]))

from genotype_support import encode_bgen_v11, format_vcf, load_genotype_files

from prs_spark.errors import InputError
from prs_spark.formats.genotypes import open_genotypes
from prs_spark.formats.genotypes.call_filters import CallRules
from prs_spark.formats.genotypes.single_sample_vcf import SingleSampleVcfReader, split_into_bins

FORMATS = ("vcf", "bed", "bgen", "gvcf")
TIMEOUT_SECONDS = 120  # the first case may compile kernels
MUTATION_TOKENS = [
    *b". ./. .|1 1/. 0 1 2 -1 -9 7/9 0/1/1 1e39 nan inf 0,0 .,. 1,1,1,1,1".split(),
    *b"2147483648 99999999999999999999 0.5 END=9 PASS NA".split(),
    *b'GT DS HDS GP GT:GT DS:GT X Y MT chrX 23 XY A,C,G,T <*> <DEL> * , : ; = # ## "'.split(),
    *b"String Integer Float Flag Character R G A #IID #FID SEX FILTER".split(),
    *(b"", b"\t", b" ", b"\n", b"\r\n", b"\r", b"\0", b"\xff", b"\xc3\xa9", b"A" * 70_000, b"A," * 300),
]
BOUNDARY_INTEGERS = [
    b"\0\0\0\0",
    b"\1\0\0\0",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\0\0\0\x10",
    b"\xff\xff\0\0",
]
VCF_RECORDS = [
    "1 10 A G GT 0/0 0|1 ./.",
    "1 20 A C,G GT:DS 0/1:1,0 1/2:0.9,1.1 0/0:.",
    "1 30 A C GT 1/. ./. 0/0",
    "1 30 A G GT ./1 1/1 0/0",
    "FILTER=q10 1 40 AT A GT:DS:HDS:GP 0|1:1:0,1:0,1,0 0|0:0.1:0,0.1:0.9,0.1,0 1|1:2:1,1:0,0,1",
    "1 50 C . GT 0/0 0/0 0/.",
    "1 60 C T GP 1,0,0,1 0,1,0,1 .",
    "X 5000000 A G GT:DS 1:0.9 0/1:1 0:0",
    "X 5000100 A G DS 0.8 1.7 0.1",
    "X 5000200 A G HDS 1 0.2,0.9 0",
    "Y 100 A G GT:DS:GP 1:1:0,1 .:.:. 0:0:1,0",
]
GVCF_RECORDS = [
    "END=9 1 1 A <NON_REF> GT:GQ:MIN_DP 0/0:50:9",
    "1 10 ATT GTT,A,<NON_REF> GT:DP 1|2:30",
    "1 20 A G,* GT:GQ 1/2:9",
    "END=90 1 30 A <DEL> GT 0/1",
    "X 5000000 A G GT:DS 1:0.9",
]


def build_seed_corpus(directory: Path) -> dict[str, list[dict[str, bytes]]]:
    """Return valid filesets by format. A fileset maps suffixes to contents, with the main file first."""
    vcf_text = format_vcf(VCF_RECORDS).replace("##INFO", '##FILTER=<ID=q10,Description="">\n##INFO')
    bed = b"\x6c\x1b\x01\x38\x0b\x2f"
    bim = b"1\trs1\t0\t10\tA\tG\n1\trs2\t0\t10\tA\tC\n23\trs3\t0\t5000000\tAT\tA\n"
    pvar = b"##x=y\n#CHROM\tPOS\tID\tREF\tALT\tFILTER\n1\t1\ta\tA\tG\t.\n1\t1\tb\tA\tC\tq\nX\t9\tc\tT\tA\t.\n"
    fam = b"f a 0 0 1 -9\nf b 0 0 2 -9\ng a 0 0 0 1\n"
    psam = b"#FID\tIID\tSEX\nf\ta\t1\nf\tb\tF\ng\tc\tNA\n"
    sample_file = b"ID_1 ID_2 missing sex\n0 0 0 D\nf a 0 1\nf b 0 2\nf c 0 NA\n"
    bgen_files = [encode_bgen_v11(np.tile(np.eye(3), (2, 1, 1)))]
    for compression in (None, "zlib", "zstd"):
        with BgenWriter(directory / "seed.bgen", 3, samples=list("abc"), compression=compression) as writer:
            writer.add_variant("v", "rs1", "1", 5, ["A", "G"], np.eye(3))
            writer.add_variant("v", "rs2", "1", 6, ["A", "G", "T"], np.eye(6)[:3])
            writer.add_variant("v", "rs3", "1", 7, ["A", "G"], np.tile([0.0, 1, 1, 0], (3, 1)), phased=True)
            mixed_ploidy = np.array([[0, 1, np.nan], [0, 1, 0], [1, 0, 0]])
            writer.add_variant(
                "v", "rs4", "X", 5_000_000, ["A", "G"], mixed_ploidy, ploidy=np.uint8([1, 2, 2])
            )
        bgen_files.append((directory / "seed.bgen").read_bytes())
    return {
        "vcf": [{".vcf": vcf_text.encode()}, {".vcf.gz": re.sub("##contig.*\n", "", vcf_text).encode()}],
        "gvcf": [{".g.vcf": format_vcf(GVCF_RECORDS).encode()}],
        "bed": [{".bed": bed, ".bim": bim, ".fam": fam}, {".bed": bed, ".bim": pvar, ".fam": psam}],
        "bgen": [{".bgen": data, ".sample": sample_file} for data in bgen_files],
    }


def mutate_bytes(data: bytes, rng: random.Random, is_binary: bool) -> bytes:
    """Apply one random mutation to `data`: to its bytes or, unless `is_binary`, to a digit or token."""
    offset = rng.randrange(len(data) + 1)
    mutation_type = rng.randrange(4 if is_binary else 16)
    if mutation_type == 0:
        return data[:offset] + rng.randbytes(1) + data[offset + 1 :]
    if mutation_type == 1:
        return data[:offset] + rng.choice(BOUNDARY_INTEGERS) + data[offset + 4 :]
    if mutation_type == 2:
        return data[:offset] + (b"" if rng.random() < 0.2 else data[offset + rng.randrange(1, 20) :])
    if mutation_type == 3:
        return data[:offset] + bytes([rng.randrange(20)]) + data[offset + 1 :]
    if mutation_type == 4:
        return data[:offset] + rng.choice(MUTATION_TOKENS) + data[offset:]
    if mutation_type >= 12 and (digits := list(re.finditer(rb"[\d.]", data))):
        offset = rng.choice(digits).start()
        return data[:offset] + bytes([rng.choice(b".0011229")]) + data[offset + 1 :]
    delimiter_patterns = [rb"(\n)", rb"(\n)", rb"([\t\n])", rb"([\s:])", rb"([\s:,=/|])"]
    tokens = re.split(delimiter_patterns[min(mutation_type - 5, rng.randrange(2, 5))], data)
    token_index = rng.randrange(0, len(tokens), 2)
    tokens[token_index] = rng.choice(tokens[::2] if mutation_type < 8 else MUTATION_TOKENS)
    return b"".join(tokens)


def write_case(seed: int, filesets: list[dict[str, bytes]], directory: Path) -> tuple[Path, dict]:
    """Write a mutated copy of one of `filesets`. Return its main file's path and the reader's options."""
    rng = random.Random(seed)
    files = dict(rng.choice(filesets))
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        suffix = rng.choice(list(files))
        # Most mutations of a VCF header are rejected before any record is read, so mutate it less often.
        header_length = files[suffix].find(b"\n1\t") + 1 if ".vcf" in suffix and rng.random() < 0.8 else 0
        mutated = mutate_bytes(files[suffix][header_length:], rng, is_binary=suffix in (".bed", ".bgen"))
        files[suffix] = files[suffix][:header_length] + mutated
    for suffix, data in files.items():
        if suffix.endswith(".gz"):
            data = gzip.compress(data, 1, mtime=0)
            data = mutate_bytes(data, rng, is_binary=True) if rng.random() < 0.05 else data
        (directory / f"case{suffix}").write_bytes(data)
    options = {"field": rng.choice([None] * 30 + ["DS", "HDS", "GP", "GT"])}
    return directory / f"case{next(iter(files))}", options | {"build": rng.choice([None, "GRCh38"])}


def load_single_sample(path: Path, field: str | None, build: str | None) -> None:
    reader = SingleSampleVcfReader(CallRules(), field, lambda *_: "", build)
    list(split_into_bins(reader.read_sample(open_genotypes([str(path)], None, field)), 25))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    faulthandler.enable()
    logging.disable()  # the BGEN library logs warnings about mutated files
    outcome_counts = Counter()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        corpus = build_seed_corpus(directory)
        deadline = time.monotonic() + options.seconds
        for seed in itertools.islice(itertools.count(options.seed), options.cases):
            format_name = options.formats[seed % len(options.formats)]
            path, reader_options = write_case(seed, corpus[format_name], directory)
            if options.verbose:
                print(format_name, seed, flush=True)
            faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
            try:
                read_file = load_single_sample if format_name == "gvcf" else load_genotype_files
                read_file(path, **reader_options)
                outcome_counts["read"] += 1
            except InputError:
                outcome_counts["rejected"] += 1
            except KeyboardInterrupt:
                raise
            except BaseException:  # a Polars panic does not derive from Exception
                outcome_counts["failed"] += 1
                print(
                    f"--formats {format_name} --seed {seed} --cases 1\n{traceback.format_exc(-3)}", flush=True
                )
            if time.monotonic() > deadline:
                break
    faulthandler.cancel_dump_traceback_later()
    print(", ".join(f"{outcome_counts[name]:,} {name}" for name in ("read", "rejected", "failed")))
    return bool(outcome_counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
