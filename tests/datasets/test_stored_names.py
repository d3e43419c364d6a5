"""Python names that are also stored on disk. Renaming one requires a migration of stored datasets."""

from dataclasses import fields

import pytest

from prs_spark.datasets.ancestry import AncestryMetadata
from prs_spark.datasets.cohort_tables import CohortMetadata, ShardMetadata
from prs_spark.datasets.ld_panel import LdMetadata
from prs_spark.datasets.loader import DATASET_CLASSES_BY_KIND
from prs_spark.datasets.qc import QcMetadata
from prs_spark.datasets.scores import ScoreSettings, ScoresMetadata
from prs_spark.datasets.sumstats import SumstatsMetadata, TraitMetadata
from prs_spark.datasets.weights import FitRecord, WeightMatrixMetadata, WeightsMetadata
from prs_spark.stats.expected_accuracy import FitStatistics
from prs_spark.store.manifest import MANIFEST_LAYOUT, DatasetManifest

STORED_KEYS = {
    DatasetManifest: "generation format_version kind build token live details summary provenance rows purge",
    AncestryMetadata: "pcs variances reference reference_build fingerprint",
    CohortMetadata: (
        "identity variants batches shards next_sample next_shard compression dosages "
        "has_reference_calls sequenced merged fasta autosome_count"
    ),
    ShardMetadata: "shard samples batches format_version",
    LdMetadata: "variants samples",
    QcMetadata: "cohort variants degrees figures",
    ScoresMetadata: "models samples settings problems",
    ScoreSettings: "ancestry cohort male_x all_variants frequencies uncertainty definition_version",
    SumstatsMetadata: "traits",
    TraitMetadata: (
        "name rows log_odds derived_se dialect effect_allele n rejected notes problems samples summary"
    ),
    WeightsMetadata: "sources fit figures traits",
    WeightMatrixMetadata: "rows models draws",
    FitRecord: "model fit summary figures",
    FitStatistics: "n h2 causal regressions samples_known converged problems",
}
STORED_COLUMNS = {
    "cohort": {
        "samples": "sample fid iid sex batch shard slot checksum",
        "variants": (
            "variant chrom pos id effect_allele other_allele site par batch frequency missingness info "
            "excluded checksum"
        ),
        "genotypes": (
            "chrom shard variant bits members patterns cells tallies calls called total squares "
            "tally_checksum checksum"
        ),
        "gaps": "batch variant stored checksum",
        "reference_calls": "batch sample region bounds checksum",
        "withdrawn": "fid_hash iid_hash checksum",
    },
    "sumstats": {
        "variants": (
            "trait_index trait row file line chrom pos id effect_allele other_allele beta se z "
            "neg_log10_p n frequency info checksum"
        ),
        "rejected": "trait_index trait file line chrom pos id effect_allele other_allele reason checksum",
        "seen": "trait_index role fid_hash iid_hash checksum",
    },
    "ld": {
        "variants": "variant chrom pos id effect_allele other_allele site block frequency sd checksum",
        "blocks": "chrom block piece size triangle links links_checksum checksum",
    },
    "weights": {
        "models": (
            "name source element variants build method options converged retried_blocks metric tuning "
            "metadata checksum"
        ),
        "weights": (
            "source row chrom pos id effect_allele other_allele frequency term weights dosage_weights "
            "posterior_sd inclusion draws checksum posterior_checksum"
        ),
        "enrichment": "model annotation share enrichment lower upper checksum",
        "contributions": "model factor effect_per_sd share partial_r left_out checksum",
        "rejected": "file line chrom pos id effect_allele other_allele reason checksum",
        "seen": "role fid_hash iid_hash checksum",
    },
    "scores": {
        "scores": "sample fid iid model_index model score z percentile coverage checksum names_checksum",
        "uncertainty": "sample fid iid model_index model sd checksum",
        "matches": (
            "model model_index problem variants matched swapped flipped by_id dropped variant_share "
            "variance_share fingerprint origin fit checksum"
        ),
        "match_log": (
            "model row chrom pos id effect_allele other_allele weight matched variant matched_pos "
            "swapped flipped by_id reason model_key checksum"
        ),
        "seen": "origin role fid_hash iid_hash checksum",
        "withdrawn": "fid_hash iid_hash checksum",
    },
    "ancestry": {
        "samples": "sample fid iid group nearest probability distance called pcs checksum",
        "reference": "sample fid iid group pcs checksum",
        "loadings": "chrom pos id effect_allele other_allele frequency sd loadings used checksum",
        "withdrawn": "fid_hash iid_hash checksum",
    },
    "qc": {
        "samples": (
            "sample fid iid group call_rate heterozygosity inbreeding x_inbreeding sex genetic_sex "
            "failed unrelated checksum"
        ),
        "variants": (
            "variant chrom pos id effect_allele other_allele call_rate frequency info hom_other het "
            "hom_effect hwe_p failed checksum"
        ),
        "group_variants": "variant id group call_rate frequency info hom_other het hom_effect hwe_p checksum",
        "relatives": "FID1 IID1 FID2 IID2 kinship degree hethet ibs0 variants sample1 sample2 checksum",
        "withdrawn": "fid_hash iid_hash checksum",
    },
}


@pytest.mark.parametrize("metadata_class", STORED_KEYS, ids=lambda metadata_class: metadata_class.__name__)
def test_metadata_fields_equal_the_stored_keys(metadata_class):
    assert [field.name for field in fields(metadata_class)] == STORED_KEYS[metadata_class].split()


def test_manifest_table_has_the_stored_columns():
    expected_columns = "generation format_version kind build token live details summary provenance rows purge"
    assert list(MANIFEST_LAYOUT.columns) == expected_columns.split()


@pytest.mark.parametrize("dataset_type", DATASET_CLASSES_BY_KIND)
def test_table_layouts_have_the_stored_columns(dataset_type):
    layouts = DATASET_CLASSES_BY_KIND[dataset_type].layouts
    actual_columns = {table: " ".join(layout.stored_schema.names) for table, layout in layouts.items()}
    assert actual_columns == STORED_COLUMNS[dataset_type]
