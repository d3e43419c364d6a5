"""Withdrawn IDs are replaced where they name a sample, and nowhere else."""

import hashlib

import numpy as np
import pytest

from prs_spark.store.redaction import SampleIdRedactor, hash_id


def test_hash_id_equals_stored_blake2b_hash():
    digest = hashlib.blake2b("Zoë".encode(), digest_size=8).digest()

    assert hash_id("Zoë") == np.frombuffer(digest, "<i8")[0]


@pytest.mark.parametrize(
    ("iid", "template"),
    [
        ("1000123", "/bulk/10/{}_23372_0_0.g.vcf.gz (and 5 more)"),
        ("1000123", "/data/{}/calls.vcf"),
        ("1000123", "sample{}.vcf"),
        ("1000123", "3 samples, such as {}, are already in it."),
        ("HG-002_b.1", "/data/{}.hard-filtered.gvcf.gz"),
        ("Jane Doe", "/data/{}.vcf"),
        ("s7", "such as {}."),
        ("7", "7 samples of /run/7/chr7/{}.vcf"),
        ("7", "cohort[{}]"),
        ("withdrawn", "/data/{}.vcf"),
    ],
)
def test_redact_text_replaces_id_idempotently(iid, template):
    redactor = SampleIdRedactor([hash_id(iid)])

    actual_text = redactor.redact_text(template.format(iid))

    assert actual_text == template.format("<withdrawn>") == redactor.redact_text(actual_text)


@pytest.mark.parametrize(
    ("iid", "text"), [("1000123", "/data/10001234.vcf"), ("1", "/data/chr1.bed"), ("1234", "ab1234cd")]
)
def test_redact_text_ignores_substring_of_another_token(iid, text):
    assert SampleIdRedactor([hash_id(iid)]).redact_text(text) == text
