"""The plan of an entire `score` command, from input sizes alone, for dry runs and the sizing guide."""

from collections.abc import Sequence
from dataclasses import dataclass

from prs_spark.planning import rates
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.planning.genotypes import GenotypeDimensions
from prs_spark.planning.matching import MatchingPlan, plan_matching
from prs_spark.planning.scoring import MODEL_BATCH_SIZE, ModelBatchSize, ScoringPlan, plan_scoring

WeightMatrixShapes = Sequence[tuple[float, int]]  # the row count and model count of each weight matrix


@dataclass(frozen=True)
class ScoreRunPlan:
    matching: MatchingPlan
    scoring: ScoringPlan

    @property
    def core_seconds(self) -> float:
        return self.matching.core_seconds + self.scoring.core_seconds

    @property
    def driver_seconds(self) -> float:
        return self.matching.driver_seconds + self.scoring.driver_seconds

    @property
    def wall_seconds(self) -> float:
        return self.matching.wall_seconds + self.scoring.wall_seconds


def plan_score_run(
    dimensions: GenotypeDimensions, matrix_shapes: WeightMatrixShapes, cluster: ClusterSpec
) -> ScoreRunPlan:
    matching_plan = plan_matching(matrix_shapes, dimensions.variant_count, cluster)
    return ScoreRunPlan(
        matching_plan, plan_scoring(dimensions, _estimate_model_batches(matrix_shapes, dimensions), cluster)
    )


def _estimate_model_batches(
    matrix_shapes: WeightMatrixShapes, dimensions: GenotypeDimensions
) -> list[ModelBatchSize]:
    """Pack the models into batches of `MODEL_BATCH_SIZE`, and size each as if every row matched a variant."""
    shapes_by_batch: list[list[tuple[float, int]]] = []
    remaining_capacity = 0
    for row_count, model_count in matrix_shapes:
        while model_count:
            if not remaining_capacity:
                shapes_by_batch.append([])
                remaining_capacity = MODEL_BATCH_SIZE
            added_count = min(model_count, remaining_capacity)
            shapes_by_batch[-1].append((min(row_count, dimensions.variant_count), added_count))
            remaining_capacity -= added_count
            model_count -= added_count
    return [_estimate_batch_size(batch_shapes, dimensions) for batch_shapes in shapes_by_batch]


def _estimate_batch_size(matrix_shapes: WeightMatrixShapes, dimensions: GenotypeDimensions) -> ModelBatchSize:
    """Estimate the size of the model batch that consists of weight matrices of `matrix_shapes`."""
    term_count = sum(row_count for row_count, _ in matrix_shapes)
    weight_count = sum(row_count * model_count for row_count, model_count in matrix_shapes)
    read_variant_count = min(
        dimensions.variant_count, term_count * rates.VARIANTS_PER_ROW_GROUP[dimensions.has_dosages]
    )
    term_bytes = term_count * rates.TERM_BYTES + weight_count * rates.WEIGHT_BYTES
    return ModelBatchSize(
        sum(model_count for _, model_count in matrix_shapes), weight_count, read_variant_count, term_bytes
    )
