"""Cost estimates for a dry run, from the shapes of a step's inputs and its command's `estimate_cost`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from prs_spark.arguments.annotations import InputContent, InputPath
from prs_spark.arguments.cost import DataShape, PlannedStep
from prs_spark.arguments.spark_tables import find_spark_table
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.scores import ScoresDataset
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.chain import LiftoverChain
from prs_spark.formats.genotypes import open_genotypes, resolve_main_file
from prs_spark.formats.incidence import read_rates
from prs_spark.formats.panels import open_panel
from prs_spark.formats.phenotypes.reader import list_data_columns
from prs_spark.formats.regions import read_block_boundaries, read_variant_list
from prs_spark.formats.samples import read_sample_list
from prs_spark.formats.sumstats.reader import SumstatsFile
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.formats.weights.reader import ScoringFile, list_scoring_files
from prs_spark.pipeline.definition import PipelineStep
from prs_spark.planning.cluster import ClusterSpec
from prs_spark.runtime.executor import Executor
from prs_spark.store.catalog import is_in_catalog
from prs_spark.store.location import supports_arrow_backend

# The typical size of a row of summary statistics or of a scoring file.
_ROW_BYTES_BY_IS_COMPRESSED = {True: 25, False: 70}
# The readers that validate the inputs whose size does not affect the cost.
_VALIDATORS: Mapping[InputContent, Callable[[str], object]] = {
    InputContent.SAMPLE_TABLE: list_data_columns,
    InputContent.INCIDENCE: read_rates,
    InputContent.LD_BLOCKS: read_block_boundaries,
    InputContent.VARIANT_LIST: read_variant_list,
    InputContent.CHAIN: LiftoverChain,
}


class StepCostEstimator:
    """Estimates the cost of steps in order, and records the shapes of their outputs for later steps."""

    def __init__(self, executor: Executor, core_count: int) -> None:
        self._executor = executor
        self._core_count = core_count
        # A run on more cores than the local executor has is assumed to use a cluster.
        self._is_local = executor.spark_version is None and core_count <= executor.parallelism
        self._workspace = CommandWorkspace(executor, None)
        self._output_shapes = dict[str, DataShape]()

    def estimate_step(self, step: PipelineStep) -> dict[str, Any]:
        """Validate the inputs of `step`, and return its `core_hours`, `gigabytes` and any task `plan`."""
        spec = step.spec
        planned_step = self._inspect_inputs(step)
        if spec.validate_inputs:
            shapes = {**planned_step.shapes, **spec.validate_inputs(planned_step)}
            planned_step = replace(planned_step, shapes=shapes)
        assert spec.estimate_cost
        estimate = spec.estimate_cost(planned_step)
        output_shape = estimate.output_shape
        if step.options.get("append"):
            previous_shape = self._output_shapes.get(step.target_path, DataShape())
            output_shape = replace(
                output_shape,
                sample_count=output_shape.sample_count + previous_shape.sample_count,
                stored_shard_sizes=previous_shape.shard_sizes + output_shape.shard_sizes,
            )
        self._output_shapes |= dict.fromkeys(step.output_paths[1:], DataShape()) | {
            step.target_path: output_shape
        }
        return {
            "core_hours": (planned_step.cluster.startup_seconds + estimate.core_seconds) / 3600,
            "gigabytes": estimate.stored_bytes / 1e9,
            **({"plan": estimate.plan} if estimate.plan else {}),
        }

    def register_skipped_step(self, step: PipelineStep) -> None:
        """Record the shape of the cohort that a skipped `step` appended to, since later batches extend it."""
        if step.options.get("append"):
            self._output_shapes[step.target_path] = (
                self._find_shape(step.target_path, InputContent.GENOTYPES) or DataShape()
            )

    def _inspect_inputs(self, step: PipelineStep) -> PlannedStep:
        """Open the inputs of `step`, and return their shapes with the step's options and its cluster."""
        markers = step.spec.find_markers(InputPath)
        shapes_by_option = {}
        file_options = set()  # the options that name files instead of datasets
        for name, paths in step.input_paths_by_option.items():
            path_shapes = []
            for path in paths:
                shape = self._find_shape(path, markers[name].content)
                if shape is None:
                    file_options.add(name)
                    shape = _inspect_files(path, name, markers[name].content, step.options)
                path_shapes.append(shape)
            shapes_by_option[name] = _concat_shapes(path_shapes)
        defaults = {name: option.parameter.default for name, option in step.spec.parameters.items()}
        # The step uses the backend of its input cohort. Genotype files are imported next to its output, so
        # without an input cohort it uses the output's backend.
        cohort_option = next(
            (name for name in step.input_paths_by_option if markers[name].content is InputContent.GENOTYPES),
            "",
        )
        reads_cohort = step.input_paths_by_option.get(cohort_option) and cohort_option not in file_options
        location = step.input_paths_by_option[cohort_option][0] if reads_cohort else step.target_path
        uses_spark_backend = is_in_catalog(self._executor, location) or not supports_arrow_backend(
            self._executor, location
        )
        cluster = ClusterSpec(self._core_count, uses_spark_backend, self._is_local)
        return PlannedStep(defaults | step.options, shapes_by_option, frozenset(file_options), cluster)

    def _find_shape(self, path: str, content: InputContent) -> DataShape | None:
        """Return the shape of an earlier step's output, a table or a dataset, or None if `path` is a file."""
        if path in self._output_shapes:
            return self._output_shapes[path]
        if find_spark_table(self._executor, path) is not None:
            return DataShape()
        dataset = None if content is InputContent.LD_PANEL else self._workspace.find_dataset(path)
        return _get_dataset_shape(dataset) if dataset else None


def _concat_shapes(shapes: list[DataShape]) -> DataShape:
    """Return the shape of inputs that have the same samples, and different variants or models."""
    if not shapes:
        return DataShape()
    return replace(
        shapes[0],
        variant_count=sum(shape.variant_count for shape in shapes),
        model_count=sum(shape.model_count for shape in shapes),
        weight_matrices=tuple(matrix for shape in shapes for matrix in shape.weight_matrices),
    )


def _get_dataset_shape(dataset: Dataset) -> DataShape:
    """Return the sample, variant and model counts of `dataset`, from its metadata."""
    match dataset:
        case CohortDataset():
            shard_sizes = tuple(dataset.meta.shard_sizes.values())
            return DataShape(
                dataset.meta.sample_count,
                dataset.meta.variants,
                dataset.meta.dosages,
                stored_shard_sizes=shard_sizes,
            )
        case LdPanel():
            return DataShape(dataset.meta.samples, dataset.meta.variants)
        case SumstatsDataset():
            return DataShape(variant_count=dataset.meta.traits[0].rows, model_count=len(dataset.meta.traits))
        case WeightsDataset():
            return DataShape.from_weight_matrices(
                [(matrix.rows, matrix.models) for matrix in dataset.meta.sources]
            )
        case ScoresDataset():
            return DataShape(dataset.meta.samples, model_count=len(dataset.meta.models))
    return DataShape()


def _inspect_files(
    pattern: str, option_name: str, content: InputContent, options: Mapping[str, Any]
) -> DataShape:
    """Open the files of `pattern` with the reader for `content`, and return their approximate shape.

    `option_name` is the option that specified `pattern`, and `options` are all options of the step.
    """
    paths = expand_paths(pattern)
    match content:
        case InputContent.GENOTYPES | InputContent.REFERENCE_GENOTYPES:
            require(
                resolve_main_file(paths[0]),
                f"{pattern} is neither a dataset nor a genotype file. Check {option_name}.",
            )
            return _inspect_genotype_files(paths, options if content is InputContent.GENOTYPES else {})
        case InputContent.FREQUENCIES if resolve_main_file(paths[0]):
            return _inspect_genotype_files(paths, {})
        case InputContent.LD_PANEL:
            panel = open_panel(pattern)
            return DataShape(
                panel.sample_count or 0,
                sum(len(chromosome.variants) for chromosome in panel.iter_chromosomes()),
            )
        case InputContent.WEIGHTS:
            weight_matrices = []
            for file_group in list_scoring_files(paths):
                model_count = len(ScoringFile.open(file_group[0], options.get("column")).model_names)
                # Each additional model column makes a row about 10% longer.
                row_count = _estimate_row_count(file_group) / (0.9 + model_count / 10)
                weight_matrices.append((row_count, model_count))
            return DataShape.from_weight_matrices(weight_matrices)
        case InputContent.SUMSTATS if files.is_file(paths[0]):
            SumstatsFile.open(paths[0], options.get("column", {}))
            return DataShape(variant_count=_estimate_row_count(paths))
        case InputContent.SAMPLE_LIST:
            return DataShape(sample_count=len(read_sample_list(pattern)))
    if content in _VALIDATORS:
        _VALIDATORS[content](pattern)
    return DataShape()


def _inspect_genotype_files(paths: list[str], options: Mapping[str, Any]) -> DataShape:
    """Return the sample count and the estimated variant count of the genotype files `paths`."""
    readers = open_genotypes(paths, options.get("sample"), options.get("field"))
    sample_count = len(readers[0].read_samples())
    has_dosages = not readers[0].path.lower().endswith(".bed")
    return DataShape(
        sample_count, sum(reader.estimate_variant_count(sample_count) for reader in readers), has_dosages
    )


def _estimate_row_count(paths: list[str]) -> float:
    """Estimate the total number of rows of the tables `paths` from their file sizes."""
    return sum(
        files.get_size(path) / _ROW_BYTES_BY_IS_COMPRESSED[path.endswith(("gz", ".zst", ".parquet"))]
        for path in paths
    )
