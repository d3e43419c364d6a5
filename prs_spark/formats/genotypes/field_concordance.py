"""The concordance check between two fields that encode the same genotypes, such as DS and GT."""

from collections import defaultdict

import numpy as np

from prs_spark.errors import InputError
from prs_spark.kernels.genotype_codec import count_disagreements

# The maximum difference between two fields, where the second is heterozygous and where it is homozygous.
_HARD_CALL_TOLERANCES = (0.75, 0.98)  # an uncertain dosage is still nearest to its hard call
_DOSAGE_TOLERANCES = (0.25, 0.25)
_MIN_DISCORDANT_CALLS = 5
_MAX_VARIANT_DISCORDANCE = 0.25  # of a variant's calls; a dosage of the wrong allele affects half or more
_MAX_FILE_DISCORDANCE = 0.05  # of the calls with an ALT allele


class FieldConcordanceCheck:
    """A check that rejects a variant, or a range of records, with more than a few discordant calls."""

    def __init__(self, path: str, advice: str) -> None:
        self._path = path
        self._advice = advice
        self._counts_by_field_pair: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])
        self._first_discordant_variants: dict[tuple[str, str], str] = {}

    def compare_fields(
        self,
        field_names: tuple[str, str],
        primary_dosages: np.ndarray,
        other_dosages: np.ndarray,
        variant_label: str,
        is_hard_call: bool,
    ) -> None:
        """Add one variant's discordant calls to the totals, and raise `InputError` if it has too many.

        Args:
            field_names: The names of the primary and the other field, for messages.
            primary_dosages: Float32 dosages (alleles, samples).
            other_dosages: The other field's dosages, of the same type and shape.
            variant_label: The variant's name in messages.
            is_hard_call: Whether `other_dosages` are hard calls, which have wider tolerances.
        """
        tolerances = _HARD_CALL_TOLERANCES if is_hard_call else _DOSAGE_TOLERANCES
        compared_count, carrier_count, discordant_count, opposite_count = count_disagreements(
            primary_dosages, other_dosages, *tolerances
        )
        totals = self._counts_by_field_pair[field_names]
        totals[0] += carrier_count
        totals[1] += discordant_count
        if discordant_count:
            self._first_discordant_variants.setdefault(field_names, variant_label)
        if (
            opposite_count >= _MIN_DISCORDANT_CALLS
            and opposite_count > _MAX_VARIANT_DISCORDANCE * compared_count
        ):
            raise self._build_error(
                field_names, f"in {opposite_count:,} of the {compared_count:,} calls at {variant_label}"
            )

    def validate_totals(self) -> None:
        """Raise `InputError` if too many of all compared calls with an ALT allele were discordant."""
        for field_names, (carrier_count, discordant_count) in self._counts_by_field_pair.items():
            if (
                discordant_count
                > (_MAX_FILE_DISCORDANCE if discordant_count >= _MIN_DISCORDANT_CALLS else 0.5)
                * carrier_count
            ):
                extent = f"in {discordant_count:,} of {carrier_count:,} calls with an ALT allele"
                raise self._build_error(
                    field_names, f"{extent}, first at {self._first_discordant_variants[field_names]}"
                )

    def _build_error(self, field_names: tuple[str, str], extent: str) -> InputError:
        return InputError(
            f"{self._path}: {field_names[0]} and {field_names[1]} disagree {extent}, so one of them is "
            f"wrong, as when alleles were swapped in only one. {self._advice}"
        )
