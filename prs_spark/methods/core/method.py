"""The interface between the `fit` command and a `--method`: its options and capabilities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_type_hints

import numpy as np

from prs_spark.errors import format_option, require
from prs_spark.methods.core.aligned_gwas import AlignedGwas
from prs_spark.methods.core.candidates import CandidateSet


@dataclass(frozen=True, kw_only=True)
class FitMethod[Settings]:
    name: str
    # A frozen dataclass. Its fields and their docstring become options of `fit`, and it checks their values.
    options: type[Settings]
    # Takes an `AlignedGwas`, or `TrainingData` if `uses_genotypes`.
    fit: Callable[[Any, Settings], CandidateSet]
    uses_genotypes: bool = False
    # "several" takes lists of GWAS and panels as ancestries; "any" does so only if the panels differ.
    gwas_arity: Literal["one", "any", "several"] = "one"
    needs_tuning: bool = False
    uses_annotations: bool = False  # whether it accepts --annotations
    # Whether the settings yield several models when there is no tuning cohort to select one.
    is_grid: Callable[[Settings], bool] = lambda settings: False
    # Returns posterior draws (variants, `POSTERIOR_DRAW_COUNT`) for a candidate's options.
    draw_posterior: Callable[[AlignedGwas, Settings, dict[str, Any]], np.ndarray] | None = None
    microseconds_per_variant: float = 250  # CPU time, for the estimate of a dry run

    def parse_settings(self, user_options: Mapping[str, Any]) -> Settings:
        """Build the method's settings from `user_options`. A scalar becomes a grid of one point."""
        types_by_name = get_type_hints(self.options)
        valid_options = ", ".join(map(format_option, types_by_name)) or "none"
        values_by_name = {}
        for name, value in user_options.items():
            name = name if name in types_by_name else f"{name}_"
            require(
                name in types_by_name,
                f"{format_option(name)} is not an option of --method {self.name}. Its options are: "
                f"{valid_options}.",
            )
            if value is not None:
                values_by_name[name] = (
                    tuple(np.ravel(value).tolist()) if types_by_name[name] == Sequence[float] else value
                )
        return self.options(**values_by_name)
