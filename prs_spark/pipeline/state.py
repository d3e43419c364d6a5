"""Deciding whether a step's output is up to date.

A step's fingerprint is a hash of its options and the versions of its inputs. A dataset stores the fingerprint
in the commit that writes it, so the two are always consistent. For file outputs, a state file next to the run
records stores it.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from prs_spark.arguments.annotations import InputContent, InputPath, OutputPath
from prs_spark.arguments.spark_tables import SparkTable, find_spark_table
from prs_spark.arguments.workspace import CommandWorkspace
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.loader import find_dataset, open_dataset
from prs_spark.engine.run_records import read_json, write_json
from prs_spark.errors import require
from prs_spark.formats import files
from prs_spark.formats.genotypes import find_companion_files, open_genotypes, resolve_main_file
from prs_spark.formats.output import is_table_file
from prs_spark.formats.samples import locate_samples
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.pipeline.definition import PipelineStep
from prs_spark.pipeline.file_versions import FileVersionCache
from prs_spark.runtime.executor import Executor
from prs_spark.store.manifest import DatasetManifest
from prs_spark.store.transaction import MANUAL_RUN


def resolve_input(executor: Executor, input_path: str) -> Dataset | SparkTable | list[str]:
    """Return the dataset or Spark table that `input_path` names, or else the sorted files that it covers.

    Those include glob matches, directory contents, companion files and -meta.yaml files. A missing file
    raises an `InputError`.
    """
    spark_table = find_spark_table(executor, input_path)
    if spark_table is not None:
        return spark_table
    if dataset := CommandWorkspace(executor, None).find_dataset(input_path):
        return dataset
    file_paths = []
    for path in expand_paths(input_path):
        main_file = resolve_main_file(path)
        if main_file and files.exists(main_file):  # a .fam or .sample file may exist without genotypes
            file_paths += [main_file, *find_companion_files(main_file)]
            continue
        require(files.exists(path), f"{path} does not exist. Check the path.")
        if files.is_directory(path):
            file_paths += files.list_files_recursively(path)
        else:
            file_paths += [path, *filter(files.exists, [f"{path}-meta.yaml"])]
    return sorted(file_paths)


def _get_input_versions(
    executor: Executor, input_path: str, version_cache: FileVersionCache, holds_genotypes: bool
) -> dict[str, Any]:
    """Return, by path, the version of the dataset, the Spark table or each file that `input_path` names."""
    source = resolve_input(executor, input_path)
    if isinstance(source, Dataset):
        return {input_path: {"generation": source.manifest.generation, "token": source.manifest.token}}
    if isinstance(source, SparkTable):
        return {input_path: source.compute_version(holds_genotypes)}
    return version_cache.get_versions(source)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _strip_batch_name(fingerprint: str) -> str:
    """Remove the bracketed batch name, which may have been redacted, from `fingerprint`.

    The fingerprint's digest still covers the batch's paths.
    """
    return re.sub(r"\[.*\]", "", fingerprint)


@dataclass(frozen=True)
class StepState:
    """The current input versions and the existing output of one pipeline step."""

    executor: Executor
    step: PipelineStep
    input_versions: dict[str, Any]
    state_path: str  # the JSON file that records the step's fingerprint, if it writes files
    output_manifest: DatasetManifest | None  # None unless the output is an existing dataset

    @staticmethod
    def from_step(
        executor: Executor, step: PipelineStep, output_directory: str, version_cache: FileVersionCache
    ) -> "StepState":
        """Read the versions of the inputs of `step`, and the manifest of its output dataset."""
        genotype_paths = {
            path
            for name, marker in step.spec.find_markers(InputPath).items()
            if marker.content is InputContent.GENOTYPES
            for path in step.input_paths_by_option.get(name, ())
        }
        input_versions: dict[str, Any] = {}
        for path in sorted(step.input_paths):
            input_versions |= _get_input_versions(executor, path, version_cache, path in genotype_paths)
        output_dataset = None if _list_output_files(step) else find_dataset(executor, step.target_path)
        manifest = output_dataset.manifest if output_dataset else None
        return StepState(
            executor, step, input_versions, f"{output_directory}/_runs/{step.name}.json", manifest
        )

    @property
    def fingerprint(self) -> str:
        """The step's name, a colon, and a hash of its command, options and input versions."""
        options = {
            key: value for key, value in self.step.options.items() if key not in ("workdir", "overwrite")
        }
        return f"{self.step.name}:{_hash_json([self.step.command_name, options, self.input_versions])}"

    @property
    def _stored_fingerprints(self) -> list[str]:
        """The fingerprints of the runs that wrote the output dataset, oldest first."""
        return self.output_manifest.provenance["steps"] if self.output_manifest else []

    def _read_state_file(self) -> dict[str, Any]:
        return read_json(self.state_path, {})

    def _get_output_mtimes(self) -> list[int | None]:
        """Return the mtime in nanoseconds of each file that the step writes, or None if it does not exist."""
        return [
            files.get_mtime_ns(path) if files.exists(path) else None
            for path in _list_output_files(self.step, include_secondary=True)
        ]

    def get_up_to_date_summary(self) -> dict[str, Any] | None:
        """Return the summary of the run that wrote the output, or None if the step must run again."""
        manifest = self.output_manifest
        if manifest and manifest.purge:  # an interrupted purge must be resumed
            return None
        if self.step.spec.get_current_summary:
            return self.step.spec.get_current_summary(self.executor, self.step.options)
        output_mtimes = self._get_output_mtimes()
        saved_state = self._read_state_file() if output_mtimes else {}
        if output_mtimes and (
            saved_state.get("stamp") != self.fingerprint or saved_state.get("written") != output_mtimes
        ):
            return None
        if _list_output_files(self.step):
            return saved_state["summary"]
        if not manifest:
            return None
        fingerprints = [
            _strip_batch_name(stored) for stored in self._stored_fingerprints if stored != MANUAL_RUN
        ]
        # A cohort accumulates the batches of several steps. For other datasets only the last step counts.
        valid_fingerprints = fingerprints if manifest.kind == "cohort" else fingerprints[-1:]
        return manifest.summary if _strip_batch_name(self.fingerprint) in valid_fingerprints else None

    def resolve_options(self) -> dict[str, Any]:
        """Return the options to run the step with, setting `append`, `sync` or `overwrite` for its output.

        A step may overwrite only what it wrote itself, unless it specifies `overwrite`. Any other existing
        output raises an `InputError`.
        """
        options = dict(self.step.options)
        if options.get("append"):
            self._validate_new_batch()
            return options | {"append": self.output_manifest is not None}
        if options.get("update"):  # scores that only this step wrote are synchronised with its weights
            return {"sync": self._owns_output_dataset()} | options
        if "out" not in options:
            return options
        owns_output = self._owns_output_dataset() if self.output_manifest else self._owns_output_files()
        require(
            owns_output or options.get("overwrite"),
            f"{options['out']} is out of date, but was written or changed outside this step, so it was not "
            "overwritten. Choose another out, or add overwrite = true.",
        )
        return options | {"overwrite": True}

    def _owns_output_dataset(self) -> bool:
        """Return whether this step created the output dataset, and no manual run has modified it.

        With `update`, no other step may have written to it either.
        """
        stored_fingerprints = self._stored_fingerprints
        relevant_fingerprints = (
            stored_fingerprints if self.step.options.get("update") else stored_fingerprints[:1]
        )
        writer_names = [fingerprint.partition(":")[0] for fingerprint in relevant_fingerprints]
        return all(name == self.step.name for name in writer_names) and MANUAL_RUN not in stored_fingerprints

    def _owns_output_files(self) -> bool:
        """Return whether the existing output files are as this step wrote them, or it was interrupted."""
        saved_state = self._read_state_file()
        if saved_state.get("begun") == _list_output_files(self.step, include_secondary=True):
            return True
        saved_mtimes = saved_state.get("written") or ()
        return all(mtime is None or mtime in saved_mtimes for mtime in self._get_output_mtimes())

    def _validate_new_batch(self) -> None:
        """Reject a batch that this step already appended, and whose samples are still in the cohort.

        Such a batch looks new if its files or the step's options have changed since.
        """
        options = self.step.options
        if not any(stored.rpartition(":")[0] == self.step.name for stored in self._stored_fingerprints):
            return
        if any(
            find_spark_table(self.executor, path) is not None
            for path in self.step.input_paths_by_option["files"]
        ):
            return  # for a table, the import itself rejects samples that are already stored
        reader = open_genotypes(expand_paths(options["files"]), options.get("sample"), options.get("field"))[
            0
        ]
        stored_samples = open_dataset(self.executor, options["out"]).read("samples")
        require(
            (locate_samples(reader.path, reader.read_samples(), stored_samples) < 0).all(),
            f"{reader.path} was appended to {options['out']} before, and since then the batch's files or the "
            "step's options have changed. To keep the stored genotypes, move the batch out of `each`, or "
            "drop its step. To replace them, first remove its samples with remove-samples --allow-return.",
        )

    def write_state_file(self, summary: dict[str, Any] | None) -> None:
        """Record the fingerprint, the output mtimes and the `summary` of a step that writes files.

        Pass None before the step runs. That records only that the files belong to this step, so that it may
        overwrite them after an interruption.
        """
        output_mtimes = self._get_output_mtimes()
        if not output_mtimes:
            return
        state: dict[str, Any] = {
            "stamp": self.fingerprint,
            "written": summary and output_mtimes,
            "summary": summary,
        }
        if summary is None:
            state["begun"] = _list_output_files(self.step, include_secondary=True)
        write_json(self.state_path, state)


def _list_output_files(step: PipelineStep, include_secondary: bool = False) -> list[str]:
    """Return the files of the step's primary output, or an empty list if that is a dataset.

    With `include_secondary`, the files of its other output options are included.
    """
    output_marker = step.spec.parameters[step.spec.target_name].find_marker(OutputPath)
    if output_marker and output_marker.list_files:
        return output_marker.list_files(step.target_path)
    output_paths = step.output_paths if include_secondary else step.output_paths[:1]
    return [path for path in output_paths if is_table_file(path)]
