"""Variant matching. Each row is 'chrom pos id effect_allele other_allele [frequency]'."""

import numpy as np
import pytest
from support import make_variant_index, make_variant_keys

from prs_spark.variants.matching import ExclusionReason, exclude_duplicate_matches, match_variants

FORWARD_SNPS = [f"2 {index} rs{index} A G 0.2" for index in range(100, 120)]
REVERSE_SNPS = [row.replace("A G", "T C") for row in FORWARD_SNPS]


def match_rows(query_rows, target_rows):
    """Match `query_rows` against an index of `target_rows`."""
    return match_variants(make_variant_keys(*query_rows), make_variant_index(*target_rows))


def get_outcome(matches, row_index=0):
    """Return the target index and allele order of a matched row, or else its exclusion reason."""
    if not matches.is_used[row_index]:
        return ExclusionReason(matches.exclusion_reasons[row_index])
    return int(matches.target_indices[row_index]), "swapped" if matches.is_swapped[row_index] else "direct"


@pytest.mark.parametrize(
    ("target_alleles", "expected", "expected_flip"),
    [
        ("A G", (0, "direct"), False),
        ("G A", (0, "swapped"), False),
        ("T C", (0, "direct"), True),
        ("C T", (0, "swapped"), True),
        ("A C", ExclusionReason.ALLELES_DIFFER, False),
        ("0 G", (0, "direct"), False),
        ("0 A", (0, "swapped"), False),
    ],
)
def test_match_accepts_either_allele_order_and_strand(target_alleles, expected, expected_flip):
    actual = match_variants(make_variant_keys("1 5 . A G"), make_variant_index(f"1 5 . {target_alleles}"))

    assert (get_outcome(actual), actual.is_flipped[0]) == (expected, expected_flip)


@pytest.mark.parametrize(
    ("query_snps", "query_frequency", "target_frequency", "expected"),
    [
        (FORWARD_SNPS, "nan", 0.5, (0, "direct")),
        (FORWARD_SNPS, 0.49, 0.51, (0, "direct")),
        (FORWARD_SNPS, 0.1, 0.9, (0, "swapped")),
        (FORWARD_SNPS, 0.35, 0.95, ExclusionReason.STRAND_UNKNOWN),
        (REVERSE_SNPS, 0.1, 0.9, (0, "swapped")),
        (REVERSE_SNPS, 0.1, 0.12, (0, "direct")),
        (REVERSE_SNPS, 0.49, 0.51, ExclusionReason.STRAND_UNKNOWN),
        (REVERSE_SNPS, "nan", 0.1, ExclusionReason.STRAND_UNKNOWN),
    ],
)
def test_match_orients_palindromic_variant_by_file_strand_and_frequency(
    query_snps, query_frequency, target_frequency, expected
):
    actual = match_rows(
        [f"1 5 . A T {query_frequency}", *query_snps], [f"1 5 . A T {target_frequency}", *FORWARD_SNPS]
    )

    assert get_outcome(actual) == expected


def test_match_does_not_flip_palindromic_variant_when_frequencies_are_of_other_allele():
    actual = match_variants(
        make_variant_keys("1 5 . A T 0.1", *FORWARD_SNPS),
        make_variant_index("1 5 . A T 0.9", *(row.replace("0.2", "0.8") for row in FORWARD_SNPS)),
    )

    assert get_outcome(actual) == (0, "direct")
    assert actual.opposite_frequency_fraction == 1


@pytest.mark.parametrize(("alleles", "expected_index"), [("AAAAGAAAG AAAAG", 1), ("A AAAAG", 0)])
def test_match_distinguishes_insertion_from_deletion_when_target_has_both(alleles, expected_index):
    actual = match_rows([f"1 5 . {alleles}"], ["1 5 . A AAAAG", "1 5 . AAAAG A"])

    assert get_outcome(actual) == (expected_index, "direct")


def test_exclude_duplicates_distinguishes_insertion_from_deletion_when_query_has_both():
    query = make_variant_keys("1 5 . A AAAAG", "1 5 . AAAAG A")
    matches = match_variants(query, make_variant_index("1 5 . AAAAG A"))

    exclude_duplicate_matches(matches, query, np.array([1.0, 2]))

    assert [get_outcome(matches, row) for row in (0, 1)] == [ExclusionReason.NOT_FOUND, (0, "direct")]


def test_match_separates_allele_pairs_that_share_an_rsid():
    actual = match_variants(
        make_variant_keys("1 5 rs1 G C", "1 5 rs1 A C", "1 9 . T C"),
        make_variant_index("1 5 rs1 A C", "1 5 rs1 G C", "1 8 . T C", "1 9 . T C"),
    )

    assert actual.target_indices.tolist() == [1, 0, 3]


def test_exclude_duplicates_keeps_one_identical_row_and_no_conflicting_row():
    query = make_variant_keys("1 5 . A G", "1 5 . A G", "1 5 . G A", "1 6 . A G", "1 6 . A G")
    matches = match_variants(query, make_variant_index("1 5 . A G", "1 6 . A G"))

    exclude_duplicate_matches(matches, query, np.array([0.5, 0.5, -0.5, 0.5, 0.7]))

    assert matches.exclusion_reasons.tolist() == [
        ExclusionReason.USED,
        *[ExclusionReason.DUPLICATE] * 2,
        *[ExclusionReason.CONFLICTING_DUPLICATE] * 2,
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (". . rs1 G A", (0, "swapped")),
        (". . RS1 G .", (0, "swapped")),
        ("1 5 . A .", (0, "direct")),
        (". . 1:5:G:A A .", (0, "direct")),
        ("1 7 . G .", (2, "direct")),
        ("1 7 . C .", ExclusionReason.SEVERAL_CANDIDATES),
        ("1 7 rs3 C .", (2, "swapped")),
        (". . rs9 A G", ExclusionReason.NOT_FOUND),
    ],
)
def test_match_accepts_incomplete_row_only_when_unambiguous(row, expected):
    actual = match_rows([row], ["1 5 rs1 A G", "1 7 rs2 T C", "1 7 rs3 G C"])

    assert get_outcome(actual) == expected


def test_match_does_not_flip_strand_when_only_allele_is_a_third_allele():
    actual = match_variants(
        make_variant_keys("1 5 . T .", *(row.replace("A G", "A .") for row in FORWARD_SNPS)),
        make_variant_index("1 5 . A G", *FORWARD_SNPS),
    )

    assert get_outcome(actual) == ExclusionReason.ALLELES_DIFFER


def test_match_uses_only_ids_when_shifted_positions_imply_another_build():
    shifted_snps = [f"2 {index + 1000} rs{index} A G" for index in range(100, 120)]

    actual = match_rows(["2 101 rs100 A G", "2 105 . A G", *shifted_snps[1:]], FORWARD_SNPS)

    assert actual.has_build_mismatch
    assert [get_outcome(actual, row) for row in range(3)] == [
        (0, "direct"),
        ExclusionReason.OTHER_BUILD,
        (1, "direct"),
    ]


def test_match_excludes_position_only_row_when_declared_builds_differ():
    target = make_variant_index(*FORWARD_SNPS, build="GRCh37")

    actual = match_variants(make_variant_keys("2 105 . A G"), target, "GRCh38")

    assert get_outcome(actual) == ExclusionReason.OTHER_BUILD


@pytest.mark.parametrize(
    "row", ["chr1 81000000 . A G", "01 8.1e+07 . a g", "1.0 81,000,000 . A g", "chr23 5 . A G", "x 5.0 . A G"]
)
def test_match_normalises_chromosome_position_and_allele_notation(row):
    expected_index = int("8" in row)

    actual = match_rows([row], ["X 5 . A G", "1 81000000 . A G"])

    assert get_outcome(actual) == (expected_index, "direct")


@pytest.mark.parametrize("seed", range(5))
def test_match_is_invariant_to_row_order_allele_order_and_strand(seed):
    rng = np.random.default_rng(seed)
    allele_pairs = [str(pair) for pair in rng.choice(["AG", "AC", "TG", "CT"], 200)]
    row_order, swap_mask, flip_mask = rng.permutation(200), rng.random(200) < 0.5, rng.random(200) < 0.5
    query_alleles = [
        pair[:: -1 if is_swapped else 1].translate(str.maketrans("ACGT", "TGCA" if is_flipped else "ACGT"))
        for pair, is_swapped, is_flipped in zip(allele_pairs, swap_mask, flip_mask, strict=True)
    ]

    actual = match_variants(
        make_variant_keys(*(f"1 {index + 1} . {' '.join(query_alleles[index])}" for index in row_order)),
        make_variant_index(*(f"1 {index + 1} . {' '.join(pair)}" for index, pair in enumerate(allele_pairs))),
    )

    assert actual.is_used.all()
    np.testing.assert_array_equal(
        [actual.target_indices, actual.is_swapped, actual.is_flipped],
        [row_order, swap_mask[row_order], flip_mask[row_order]],
    )


def test_match_does_not_flip_palindromic_variants_when_ancestry_differs():
    alleles = ["A G"] * 200 + ["A T"] * 40
    query_rows = [f"1 {index + 1} . {pair} 0.2" for index, pair in enumerate(alleles)]
    target_rows = [
        f"1 {index + 1} . {pair} {0.2 if index % 10 else 0.8}" for index, pair in enumerate(alleles)
    ]

    actual = match_variants(make_variant_keys(*query_rows), make_variant_index(*target_rows))

    assert actual.is_used.all() and not actual.is_swapped.any()


DRIFTED_SNPS = [row.replace("0.2", "0.42") for row in FORWARD_SNPS[:4]] + FORWARD_SNPS[4:]


def test_match_keeps_palindromic_variant_and_indel_when_small_model_has_drifted_frequencies():
    actual = match_rows(
        ["1 5 . G C 0.27", "1 9 . TA T 0.3", *FORWARD_SNPS],
        ["1 5 . G C 0.65", "1 9 . TA T 0.7", *DRIFTED_SNPS],
    )

    assert actual.is_used.all() and not actual.is_swapped.any()


def test_match_excludes_palindromic_variant_when_reverse_strand_model_has_drifted_frequencies():
    actual = match_rows(["1 5 . G C 0.27", *REVERSE_SNPS], ["1 5 . G C 0.65", *DRIFTED_SNPS])

    assert get_outcome(actual) == ExclusionReason.STRAND_UNKNOWN


OPPOSITE_INDELS = (
    "1 5 . TG T 0.017",
    "1 5 . T TG 0.783",
)  # TG is a rare insertion, and the REF of a deletion
SWAPPED_SNPS = [row.replace("A G 0.2", "G A 0.8") for row in FORWARD_SNPS]


@pytest.mark.parametrize("indels", [OPPOSITE_INDELS, OPPOSITE_INDELS[::-1]])
@pytest.mark.parametrize(
    ("row", "expected_indel_index", "expected_order"),
    [
        ("TG T 0.155", 1, "swapped"),
        ("T TG 0.845", 1, "direct"),
        ("TG T 0.03", 0, "direct"),
        ("T TG 0.99", 0, "swapped"),
    ],
)
def test_match_selects_opposite_indel_with_nearest_frequency(
    indels, row, expected_indel_index, expected_order
):
    actual = match_variants(
        make_variant_keys(f"1 5 . {row}", *SWAPPED_SNPS), make_variant_index(*indels, *FORWARD_SNPS)
    )

    assert get_outcome(actual) == (indels.index(OPPOSITE_INDELS[expected_indel_index]), expected_order)


@pytest.mark.parametrize("frequency", ["nan", 0.09])
def test_match_without_informative_frequency_selects_alt_indel_only_when_effect_alleles_are_alt(frequency):
    row = f"1 5 . TG T {frequency}"
    target_rows = [*OPPOSITE_INDELS, *FORWARD_SNPS]

    actual_with_alt_snps = match_rows([row, *FORWARD_SNPS], target_rows)
    actual_with_ref_snps = match_rows([row, *SWAPPED_SNPS], target_rows)

    assert get_outcome(actual_with_alt_snps) == (0, "direct")
    assert get_outcome(actual_with_ref_snps) == ExclusionReason.SEVERAL_CANDIDATES


def test_match_selects_opposite_indel_by_id():
    actual = match_variants(
        make_variant_keys("1 5 rs2 TG T", *SWAPPED_SNPS),
        make_variant_index("1 5 rs1 TG T", "1 5 rs2 T TG", *FORWARD_SNPS),
    )

    assert get_outcome(actual) == (1, "swapped")


@pytest.mark.parametrize(
    ("indel", "first_snp", "expected"),
    [
        ("1 5 . TG T", "3 1 . A G", ExclusionReason.NOT_FOUND),
        ("1 5 rs1 TG T", "3 1 . A G", (0, "swapped")),
        ("1 5 . TG T 0.88", "3 1 . A G", (0, "swapped")),
        ("1 5 . TG T", "3 1 . G A", (0, "swapped")),
    ],
)
def test_match_swaps_indel_only_when_id_frequency_or_swapped_snp_supports_it(indel, first_snp, expected):
    snps = [f"3 {index + 1} . A G" for index in range(100)]

    actual = match_rows([indel, first_snp, *snps[1:]], ["1 5 rs1 T TG 0.1", *snps])

    assert get_outcome(actual) == expected


def test_match_ignores_positional_ids_when_builds_differ():
    rows = ["1 5 1:5:G:A A G", "1 6 chr1_6 A G", "1 7 7 A G", "1 8 rs8 A G"]

    actual = match_variants(
        make_variant_keys(*rows, "1 9 1:9 A G"),
        make_variant_index(*rows, "1 90 1:9 A G", build="GRCh37"),
        "GRCh38",
    )

    assert actual.exclusion_reasons.tolist() == [
        *[ExclusionReason.OTHER_BUILD] * 3,
        ExclusionReason.USED,
        ExclusionReason.USED,
    ]
    assert actual.is_matched_by_id[3:].all()  # the last target was lifted over, and kept its old ID


def test_match_excludes_ambiguous_palindromic_variant_when_others_are_flipped():
    palindromic = [f"1 {pos} . A T" for pos in range(1, 5)]
    query = make_variant_keys(
        *(f"{row} 0.1" for row in palindromic[:3]), f"{palindromic[3]} 0.45", *FORWARD_SNPS
    )

    actual = match_variants(
        query,
        make_variant_index(
            *(f"{row} 0.9" for row in palindromic[:3]), f"{palindromic[3]} 0.55", *FORWARD_SNPS
        ),
    )

    assert [get_outcome(actual, row) for row in (0, 3)] == [(0, "swapped"), ExclusionReason.STRAND_UNKNOWN]


def test_match_reports_absent_rsid_as_not_found_when_builds_differ():
    actual = match_variants(
        make_variant_keys("2 7 rs100 A G", "2 8 rs999 A G", "2 9 . A G"),
        make_variant_index(*FORWARD_SNPS, build="GRCh37"),
        "GRCh38",
    )

    assert actual.exclusion_reasons.tolist() == [
        ExclusionReason.USED,
        ExclusionReason.NOT_FOUND,
        ExclusionReason.OTHER_BUILD,
    ]


@pytest.mark.parametrize(
    ("first_alleles", "second_alleles", "expected"),
    [("G A", "T A", False), ("A G", "T A", True), ("A G", "A T", True), ("G A", "A T", False)],
)
def test_variant_index_infers_counted_ref_allele_from_third_allele(first_alleles, second_alleles, expected):
    actual_index = make_variant_index(
        f"1 5 . {first_alleles}", f"1 5 . {second_alleles}", "1 6 . A G", site_indices=[0, 0, 2]
    )

    assert actual_index.is_ref_counted.tolist() == [expected, False, False]
