"""Writers of LD panels in the layouts that other tools publish.

`sites` has the columns chrom, pos, id, a1, a2, frequency and block. `ld` is their correlation matrix.
"""

import gzip
import shutil
import struct

import h5py
import numpy as np
import polars as pl
import rdata
import scipy.sparse
import zarr
from scipy.linalg import block_diag


def _iter_blocks(sites, ld):
    """Yield the sites and the correlation matrix of each LD block."""
    for block_sites in sites.with_row_index().partition_by("block"):
        yield block_sites, ld[np.ix_(block_sites["index"], block_sites["index"])]


def _iter_chromosomes(sites, ld):
    """Yield the sites and the correlation matrix of each chromosome."""
    for chrom_sites in sites.with_row_index().partition_by("chrom"):
        yield chrom_sites.drop("index"), ld[np.ix_(chrom_sites["index"], chrom_sites["index"])]


def write_viprs_panel(directory, sites, ld, sample_count, dtype=np.int16, zipped=False, band_width=None):
    """Write one Zarr store per chromosome, with correlations quantised to the integer type `dtype`.

    Each row of the upper triangle ends with its LD block or, with `band_width`, that far from the diagonal.
    """
    for chrom_sites, matrix in _iter_chromosomes(sites, ld):
        store_name = f"chr_{chrom_sites['chrom'][0]}"
        attributes = {
            "Chromosome": int(chrom_sites["chrom"][0]),
            "Sample size": sample_count,
            "Genome build": "GRCh37",
        }
        group = zarr.open_group(directory / store_name, mode="w", zarr_format=2, attributes=attributes)
        row_stops = np.searchsorted(chrom_sites["block"], chrom_sites["block"], "right")
        row_stops = (
            row_stops
            if band_width is None
            else np.minimum(np.arange(len(chrom_sites)) + band_width, len(chrom_sites))
        )
        rows = [matrix[row_index, row_index + 1 : stop] for row_index, stop in enumerate(row_stops)]
        arrays = {"matrix/data": np.rint(np.concatenate(rows) * np.iinfo(dtype).max).astype(dtype)}
        arrays |= {
            "matrix/indptr": np.cumsum([0, *map(len, rows)]),
            "metadata/bp": np.int32(chrom_sites["pos"]),
        }
        arrays["metadata/maf"] = np.float32(chrom_sites["frequency"])
        for array_name, column in {"snps": "id", "a1": "a1", "a2": "a2"}.items():
            arrays[f"metadata/{array_name}"] = np.array(
                chrom_sites[column].to_list(), np.dtypes.StringDType()
            )
        for key, values in arrays.items():
            group.create_array(key, data=values, chunks=(5000,), config={"write_empty_chunks": True})
        if zipped:
            shutil.make_archive(directory / store_name, "zip", directory, store_name)
            shutil.rmtree(directory / store_name)


def write_prs_cs_panel(directory, sites, ld, sample_count, is_multi_ancestry=False):
    """Write a PRS-CS panel, whose first eight blocks on each chromosome are empty.

    With `is_multi_ancestry`, use the PRS-CSx layout, and count the second allele of every third variant.
    """
    panel_directory = directory / "ldblk_1kg_afr"
    panel_directory.mkdir(parents=True)
    snp_info = sites.select(CHR="chrom", SNP="id", BP="pos", A1="a1", A2="a2", MAF="frequency")
    signs = np.where(is_multi_ancestry & (np.arange(len(sites)) % 3 == 0), -1, 1)
    if is_multi_ancestry:
        snp_info = snp_info.rename({"MAF": "FRQ_AFR"}).with_columns(FRQ_EUR=0.3, FLP_AFR=signs, FLP_EUR=1)
    snp_info.write_csv(
        directory / "snpinfo_mult_1kg_hm3" if is_multi_ancestry else panel_directory / "snpinfo_1kg_hm3",
        separator="\t",
    )
    for chrom_sites, matrix in _iter_chromosomes(sites, ld * np.outer(signs, signs)):
        with h5py.File(panel_directory / f"ldblk_1kg_chr{chrom_sites['chrom'][0]}.hdf5", "w") as file:
            for block_number in range(1, 9):
                file[f"blk_{block_number}/ldblk"] = file[f"blk_{block_number}/snplist"] = np.empty(0)
            for block_number, (block_sites, block_ld) in enumerate(_iter_blocks(chrom_sites, matrix), 9):
                file.create_dataset(f"blk_{block_number}/ldblk", data=block_ld, compression="gzip")
                file[f"blk_{block_number}/snplist"] = np.array(block_sites["id"].to_list(), "S")


def write_gctb_panel(directory, sites, ld, sample_count, matrix_format="triangle", retained_variance=1.0):
    """Write a GCTB panel with one file per LD block.

    A `matrix_format` of "triangle" or "square" stores the correlations. Any other stores the eigenpairs that
    explain the fraction `retained_variance`, in descending order for "falling" and otherwise ascending.
    """
    directory.mkdir(exist_ok=True)
    snp_info = sites.select(Chrom="chrom", ID="id", PhysPos="pos", A1="a1", A2="a2", A1Freq="frequency")
    snp_info = snp_info.with_columns(N=sample_count, Block=sites["block"] + 7)
    snp_info.write_csv(directory / "snp.info", separator=" ")
    for block_sites, matrix in _iter_blocks(sites, ld):
        prefix = directory / f"block{block_sites['block'][0] + 7}"
        if matrix_format in ("triangle", "square"):
            correlations = (
                matrix[np.tril_indices(len(block_sites))] if matrix_format == "triangle" else matrix
            )
            np.float32(correlations).tofile(f"{prefix}.ldm.bin")
            continue
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        discarded_variance = (1 - retained_variance) * eigenvalues.sum()
        retained_indices = np.flatnonzero(eigenvalues.cumsum() >= discarded_variance - 1e-9)
        if matrix_format == "falling":
            retained_indices = retained_indices[::-1]
        header = struct.pack(
            "<iiff", len(block_sites), len(retained_indices), eigenvalues.sum(), retained_variance
        )
        payload = np.float32([*eigenvalues[retained_indices], *eigenvectors.T[retained_indices].ravel()])
        prefix.with_suffix(".eigen.bin").write_bytes(header + payload.tobytes())


def _serialise_s4_object(slots):
    """Serialise an S4 object in R's RDS format. `slots` maps names to strings or numeric arrays."""

    def pack_integers(*integers):
        return struct.pack(f">{len(integers)}i", *integers)

    def pack_string(value):
        return pack_integers(0x40009, len(value)) + value.encode()

    data = b"X\n" + pack_integers(2, 0x40000, 0x20300, 25 | 1 << 8 | 1 << 9 | 1 << 16)
    for name, value in slots.items():
        data += pack_integers(0x402, 1) + pack_string(name)
        if isinstance(value, str):
            data += pack_integers(16, 1) + pack_string(value)
        else:
            is_real = value.dtype.kind == "f"
            data += (
                pack_integers(13 + is_real, len(value)) + value.astype(">f8" if is_real else ">i4").tobytes()
            )
    return gzip.compress(data + pack_integers(254), 1)


def write_ldpred2_panel(directory, sites, ld, sample_count, triangle="U"):
    """Write an LDpred2 map, and the upper ("U") or lower `triangle` of each chromosome as a dsCMatrix."""
    (directory / "ldref").mkdir(parents=True)
    variant_map = sites.select(
        chr=pl.col("chrom").cast(int), pos="pos", a0="a2", a1="a1", rsid="id", af_UKBB="frequency"
    )
    variant_map = variant_map.with_columns(block_id=sites["block"], pos_hg18=0, pos_hg38=0)
    rdata.write_rds(directory / "map_hm3_plus.rds", variant_map.to_pandas())
    for chrom_sites, matrix in _iter_chromosomes(sites, ld):
        block_diagonal = block_diag(*(block_ld for _, block_ld in _iter_blocks(chrom_sites, matrix)))
        sparse = scipy.sparse.csc_array(
            np.triu(block_diagonal) if triangle == "U" else np.tril(block_diagonal)
        )
        slots = {"i": sparse.indices, "p": sparse.indptr, "Dim": np.array(sparse.shape), "x": sparse.data}
        path = directory / f"ldref/LD_with_blocks_chr{chrom_sites['chrom'][0]}.rds"
        path.write_bytes(_serialise_s4_object(slots | {"uplo": triangle, "class": "dsCMatrix"}))
