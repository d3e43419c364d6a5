"""The inputs and the result of a command's `estimate_cost`, which a dry run calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prs_spark.planning import rates

if TYPE_CHECKING:
    from prs_spark.planning.cluster import ClusterSpec
    from prs_spark.planning.genotypes import GenotypeDimensions
    from prs_spark.planning.score_run import ScoreRunPlan


@dataclass(frozen=True)
class DataShape:
    """The dimensions of an input or an output. Those that are unknown or do not apply have their defaults."""

    sample_count: float = 0
    variant_count: float = 0  # for weights: summed over all models
    has_dosages: bool = False
    model_count: float = 1  # or the number of traits
    binary_trait_count: int = 0
    stored_shard_sizes: tuple[int, ...] = ()
    weight_matrices: tuple[tuple[float, int], ...] = ()  # the row count and the model count of each

    @classmethod
    def from_weight_matrices(cls, weight_matrices: Sequence[tuple[float, int]]) -> "DataShape":
        """Return the shape of a weights dataset, from each weight matrix's row count and model count."""
        return cls(
            variant_count=sum(row_count * model_count for row_count, model_count in weight_matrices),
            model_count=sum(model_count for _, model_count in weight_matrices),
            weight_matrices=tuple(weight_matrices),
        )

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        """The sample count of each shard: as stored, or else as an import would partition the samples."""
        from prs_spark.datasets.shard_scan import MAX_SHARD_SAMPLES

        full_shard_count, remainder = divmod(int(self.sample_count), MAX_SHARD_SAMPLES)
        return self.stored_shard_sizes or (MAX_SHARD_SAMPLES,) * full_shard_count + (remainder,) * bool(
            remainder
        )

    @property
    def genotype_count(self) -> float:
        return self.sample_count * self.variant_count

    def to_genotype_dimensions(self) -> "GenotypeDimensions":
        from prs_spark.planning.genotypes import GenotypeDimensions

        return GenotypeDimensions(self.shard_sizes or (1,), max(1, int(self.variant_count)), self.has_dosages)


@dataclass(frozen=True)
class CostEstimate:
    """A step's predicted output and cost. `plan` holds additional metrics for the run record."""

    output_shape: DataShape
    core_seconds: float
    stored_bytes: float = 0
    plan: Mapping[str, float] | None = None


@dataclass(frozen=True)
class PlannedStep:
    """A pipeline step in a dry run.

    Attributes:
        options: All of the command's options, with their defaults.
        shapes: The shape of each input that was given, by option.
        file_options: The options whose files exist now, unlike datasets, tables and outputs of earlier steps.
        cluster: The cores and the backend to plan for.
    """

    options: Mapping[str, Any]
    shapes: Mapping[str, DataShape]
    file_options: frozenset[str]
    cluster: "ClusterSpec"

    def apply_keep(self, shape: DataShape) -> DataShape:
        """Return `shape` with the number of samples in --keep, if that is known."""
        sample_count = self.shapes.get("keep", DataShape()).sample_count or shape.sample_count
        return replace(shape, sample_count=sample_count, stored_shard_sizes=())

    def estimate_scan_seconds(self, shape: DataShape) -> float:
        """Return the core-seconds to read all genotypes of a cohort of `shape`."""
        return shape.to_genotype_dimensions().estimate_read_seconds(
            shape.sample_count, shape.variant_count, self.cluster
        )

    def plan_scoring(self, cohort_shape: DataShape) -> "ScoreRunPlan":
        """Plan the scoring of --weights in a cohort of `cohort_shape`."""
        from prs_spark.planning.score_run import plan_score_run

        weight_matrices = self.shapes["weights"].weight_matrices or [(1, 1)]
        return plan_score_run(cohort_shape.to_genotype_dimensions(), weight_matrices, self.cluster)

    def estimate_cohort_write(self, shape: DataShape) -> CostEstimate:
        """Return the cost of writing a new cohort of `shape`."""
        genotype_bytes = shape.to_genotype_dimensions().estimate_stored_bytes(
            shape.sample_count, shape.variant_count
        )
        core_seconds = shape.genotype_count * rates.IMPORT_SECONDS[shape.has_dosages]
        core_seconds += 3.3e-6 * shape.variant_count
        core_seconds += self.cluster.uses_spark_backend * genotype_bytes * rates.JVM_WRITE_SECONDS
        return CostEstimate(shape, core_seconds, genotype_bytes + 40 * shape.variant_count)

    def estimate_cohort_rewrite(self, shape: DataShape) -> CostEstimate:
        """Return the cost of rewriting every shard of a cohort of `shape`."""
        write_seconds = shape.genotype_count * rates.IMPORT_SECONDS[shape.has_dosages]
        return CostEstimate(shape, self.estimate_scan_seconds(shape) + write_seconds)


def estimate_score_processing(shape: DataShape) -> CostEstimate:
    """Return the cost of one pass on the driver over scores of `shape`."""
    score_count = shape.sample_count * shape.model_count
    return CostEstimate(DataShape(), rates.EVALUATE_SECONDS * score_count, 10 * score_count)


def validate_traits(step: PlannedStep) -> dict[str, DataShape]:
    """Check that --pheno has each column of --trait, and count the binary traits."""
    from prs_spark.formats.phenotypes.reader import is_likely_binary, to_name_list

    if "pheno" not in step.file_options:
        return {}
    traits = to_name_list(step.options["trait"] or ())
    binary_trait_count = sum(is_likely_binary(step.options["pheno"], trait) for trait in traits)
    return {"pheno": DataShape(binary_trait_count=binary_trait_count)}
