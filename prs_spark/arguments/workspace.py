"""`CommandWorkspace`, which opens a command's inputs and outputs, and imports files as temporary datasets."""

import atexit
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from prs_spark.arguments.file_options import GenomeOptions, GenotypeFileOptions, select_options
from prs_spark.datasets.ancestry import AncestryDataset
from prs_spark.datasets.base import Dataset
from prs_spark.datasets.cohort import CohortDataset
from prs_spark.datasets.ld_panel import LdPanel
from prs_spark.datasets.loader import bind_dataset, open_dataset, require_dataset_type
from prs_spark.datasets.qc import QcDataset
from prs_spark.datasets.summary_types import ScoringFileSummary
from prs_spark.datasets.sumstats import SumstatsDataset
from prs_spark.datasets.weights import WeightsDataset
from prs_spark.errors import InputError, format_option, require
from prs_spark.formats import files
from prs_spark.formats.files import (
    GenotypesInput,
    PathInput,
    PathsInput,
    TableInput,
    TablesInput,
    to_optional_path,
    to_path,
)
from prs_spark.formats.frames import is_frame
from prs_spark.formats.genotypes import resolve_main_file
from prs_spark.formats.output import is_table_file
from prs_spark.formats.text.parsing import expand_paths
from prs_spark.runtime.executor import CLOSURE_TRANSPORT, Executor
from prs_spark.store.backends import has_manifest_table
from prs_spark.store.catalog import is_in_catalog
from prs_spark.store.concurrency import run_in_background
from prs_spark.store.exchange import transport_closure_via_storage
from prs_spark.store.location import DatasetLocation
from prs_spark.store.staging import STAGING_AREA, StagingArea
from prs_spark.store.store_access import allows_direct_io
from prs_spark.store.transaction import DatasetTransaction

if TYPE_CHECKING:  # each method imports the engine that it calls, so that a command loads only what it uses
    from prs_spark.engine.importers.genotype_sources import GenotypeOptions
    from prs_spark.engine.importers.sumstats import SumstatsOptions
    from prs_spark.engine.scoring.workflow import ModelInputs

_FILE_PATH_PATTERN = re.compile(r"\.(gz|bgz|zst|bed|pgen|bgen|g?vcf|bcf)$|[*?]")


class CommandWorkspace:
    """The context in which a command opens its datasets, or imports files into the staging directory.

    Imported datasets are removed when the context exits, and the dataset behind an output file when Python
    exits. `file_options` holds the command's options of genotype files and of scoring files.
    """

    def __init__(
        self,
        executor: Executor,
        work_directory: PathInput | None,
        file_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.executor = executor
        self._file_options = file_options or {}
        self._has_genotype_files = False  # if so, a dataset among the inputs does not reject their options
        self._sample_file_paths: list[str] | None = None  # the genotype files that --sample was applied to
        self._work_directory = to_optional_path(work_directory)
        self._staging_area = StagingArea(executor, self._work_directory)
        self._output_file: str | None = None
        self._prefetched: dict[str, Future[Dataset | None]] = {}  # by path

    @cached_property
    def genotype_options(self) -> "GenotypeOptions":
        from prs_spark.engine.importers.genotype_sources import GenotypeOptions

        return select_options(GenotypeOptions, self._file_options)

    def __enter__(self) -> "CommandWorkspace":
        if self._file_options:
            _ = self.genotype_options  # an invalid value is rejected before any file is imported
        self._context_tokens = (
            STAGING_AREA.set(self._staging_area),
            CLOSURE_TRANSPORT.set(transport_closure_via_storage),
        )
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        STAGING_AREA.reset(self._context_tokens[0])
        CLOSURE_TRANSPORT.reset(self._context_tokens[1])
        self._staging_area.remove_all()
        if not exception_type:
            self._staging_area.remove_abandoned()

    def begin_temporary_dataset[D: Dataset](self, dataset_class: type[D]) -> DatasetTransaction[D]:
        """Begin a dataset in the staging directory, which is removed when the context exits."""
        return DatasetTransaction(
            self.executor, self._staging_area.create_staging_path(dataset_class.list_tables), dataset_class
        )

    @contextmanager
    def prefetch_datasets(self, *inputs: TablesInput) -> Iterator[None]:
        """Open the paths among `inputs` concurrently, if that takes requests or Spark jobs.

        Within the context, `find_dataset` returns each result, or raises its error.
        """
        items: list[Any] = []
        for source in inputs:
            items += source if isinstance(source, list | tuple) else [source]
        paths = list(dict.fromkeys(os.fspath(item) for item in items if isinstance(item, str | os.PathLike)))
        if self.executor.has_shared_mounts and allows_direct_io(self.executor):
            paths = list(filter(files.is_remote, paths))
        with run_in_background([partial(self._open_stored, path) for path in paths]) as futures:
            self._prefetched = dict(zip(paths, futures, strict=True))
            try:
                yield
            finally:
                self._prefetched = {}

    def find_dataset(self, source: TablesInput) -> Dataset | None:
        """Return the dataset that `source` names, or None if it names files or is a DataFrame."""
        if isinstance(source, str | os.PathLike) and os.fspath(source) in self._prefetched:
            return self._prefetched.pop(os.fspath(source)).result()
        return self._open_stored(source)

    def _open_stored(self, source: TablesInput) -> Dataset | None:
        """Open the dataset that `source` names, or return None for files. Prefetched results are not used."""
        if isinstance(source, Dataset):
            return bind_dataset(self.executor, source)
        if is_frame(source):
            return None
        paths = expand_paths(source)
        require(paths, "An input is empty. Name a file or a dataset.")
        if len(paths) > 1 or is_table_file(paths[0]):
            return None
        if files.is_remote(paths[0]):
            if self._is_remote_file_path(paths[0]):
                return None
        elif (
            files.is_file(paths[0])
            or resolve_main_file(paths[0])
            or (os.path.isdir(paths[0]) and not _has_delta_tables(paths[0]))
        ):
            return None
        return open_dataset(self.executor, paths[0])

    def find_typed_dataset[D: Dataset](self, source: TablesInput, dataset_class: type[D]) -> D | None:
        """Return the dataset that `source` names, which must be a `dataset_class`, or None for files."""
        dataset = self.find_dataset(source)
        return require_dataset_type(dataset, dataset_class) if dataset else None

    def _may_exist(self, path: str) -> bool:
        """Return whether a file or a dataset may exist at `path`. A remote path is assumed to exist."""
        return bool(
            files.is_remote(path)
            or os.path.exists(path)
            or resolve_main_file(path)
            or is_in_catalog(self.executor, path)
        )

    def apply_genotype_options(self, inputs: Iterable[GenotypesInput | None]) -> None:
        """Apply the options of genotype files to those `inputs` that are files. Reject them if none is."""
        datasets = [self.find_dataset(source) for source in inputs if source is not None]
        self._has_genotype_files = any(dataset is None for dataset in datasets)
        has_cohort = any(isinstance(dataset, CohortDataset) for dataset in datasets)
        for option_name in _list_import_options(self.genotype_options):
            require(
                self._has_genotype_files or (option_name == "fasta" and has_cohort),
                f"{format_option(option_name)} applies when genotype files are imported, and no input is "
                "one. Leave it out.",
            )

    def get_autosome_count(self, source: GenotypesInput) -> int:
        """Return the autosome count of the cohort `source`, without importing it."""
        dataset = self.find_dataset(source)
        if isinstance(dataset, CohortDataset):
            return dataset.meta.autosome_count
        return self.genotype_options.autosome_count

    def open_cohort(self, source: GenotypesInput) -> CohortDataset:
        """Open a cohort, or import it with the options of genotype files. --fasta replaces a stored path."""
        options = self.genotype_options
        if dataset := self.find_dataset(source):
            cohort = require_dataset_type(dataset, CohortDataset)
            if not self._has_genotype_files:
                _reject_import_options(cohort, replace(options, fasta=None))
            require(
                options.autosome_count in (type(options).autosome_count, cohort.meta.autosome_count),
                f"--autosome-count is {options.autosome_count}, and {cohort.label} was imported with "
                f"{cohort.meta.autosome_count}. Leave it out, or import the files again with it.",
            )
        else:
            if options.sample and not is_frame(source):
                paths = expand_paths(source)
                self._sample_file_paths = self._sample_file_paths or paths
                require(
                    paths == self._sample_file_paths,
                    f"--sample names the samples of one cohort, and both {self._sample_file_paths[0]} and "
                    f"{paths[0]} are genotype files. Import one of them with import-genotypes first.",
                )
            cohort = self._import_genotypes(source, options)
        cohort.fasta_path = options.fasta or cohort.fasta_path
        return cohort

    def open_reference_cohort(
        self, source: GenotypesInput, build: str | None, autosome_count: int
    ) -> CohortDataset:
        """Open or import reference genotypes, to which the options of the cohort's files do not apply."""
        from prs_spark.engine.importers.genotype_sources import GenotypeOptions

        if dataset := self.find_dataset(source):
            return require_dataset_type(dataset, CohortDataset)
        try:
            return self._import_genotypes(source, GenotypeOptions(build=build, autosome_count=autosome_count))
        except InputError as error:
            option_names = GenotypeFileOptions.__optional_keys__ - GenomeOptions.__optional_keys__
            if not any(format_option(name) in str(error) for name in option_names):
                raise
            raise InputError(
                f"{error} This command applies that option only to its cohort, so import "
                f"{expand_paths(source)[0]} with import-genotypes first."
            ) from error

    def _import_genotypes(self, source: GenotypesInput, options: "GenotypeOptions") -> CohortDataset:
        from prs_spark.engine.importers.genotypes import import_genotype_files

        return self._import_files(
            source, CohortDataset, lambda transaction: import_genotype_files(transaction, source, options)
        )

    def open_cohort_across_batches(
        self, source: GenotypesInput, qc: QcDataset | None = None
    ) -> CohortDataset:
        """Open a cohort for statistics over all its samples, without the samples and variants `qc` excludes.

        In sequencing data, the reference calls that a batch implies at other batches' variants are imputed.
        """
        from prs_spark.engine.reference_imputation.imputed_cohort import impute_across_batches

        cohort = impute_across_batches(self.open_cohort(source))
        return qc.filter_cohort(cohort) if qc else cohort

    def open_cohort_with_matching_qc(self, source: GenotypesInput, qc: QcDataset | None) -> CohortDataset:
        """Open a cohort, and apply the exclusions of `qc` if the two have any sample in common."""
        return _apply_matching_qc(self.open_cohort(source), qc)

    def open_qc(self, source: PathInput | None) -> QcDataset | None:
        """Open the QC dataset of --qc, or return None if `source` is None."""
        if source is None:
            return None
        dataset = self.find_typed_dataset(source, QcDataset)
        require(dataset, f"{to_path(source)} is a file. Give --qc the dataset that `qc` wrote.")
        return dataset

    def open_sumstats(self, source: TablesInput, options: "SumstatsOptions") -> SumstatsDataset:
        """Open a sumstats dataset, or import GWAS files with `options`."""
        from prs_spark.engine.importers.sumstats import ParsedGwas, store_gwas

        if dataset := self.find_typed_dataset(source, SumstatsDataset):
            _reject_import_options(dataset, options)
            return dataset
        return self._import_files(
            source,
            SumstatsDataset,
            lambda transaction: store_gwas(transaction, ParsedGwas.from_sources(source, options)),
        )

    def open_ld_panel(
        self, source: PathsInput, blocks_path: str | None = None, qc: QcDataset | None = None
    ) -> LdPanel:
        """Open an LD dataset, or compute a temporary one if `source` is a cohort or genotype files.

        The BED file `blocks_path` and the exclusions of `qc` apply only to that computation.
        """
        dataset = self.find_dataset(source)
        if isinstance(dataset, LdPanel):
            require(
                not blocks_path,
                f"{dataset.label} has its blocks already. Leave --blocks out, or give it to `ld`.",
            )
            return dataset
        paths = expand_paths(source)
        require(
            dataset or resolve_main_file(paths[0]) or not files.is_directory(paths[0]),
            f"{paths[0]} is a directory, but not a dataset. If it is a published LD panel, run `import-ld` "
            "on it.",
        )
        from prs_spark.engine.ld.blocks import LdOptions, compute_ld

        options = LdOptions(blocks_path)
        cohort = _apply_matching_qc(self.open_cohort_across_batches(source), qc)
        with self.begin_temporary_dataset(LdPanel) as transaction:
            panel = compute_ld(transaction, cohort, options)
        panel.label = cohort.label
        return panel

    def open_models(self, source: TablesInput, autosome_count: int) -> "ModelInputs":
        """Open weights datasets, and import scoring files for a cohort with `autosome_count` autosomes."""
        from prs_spark.engine.scoring.workflow import ModelInputs

        path_dataset_pairs = [(path, self.find_dataset(path)) for path in expand_paths(source)]
        datasets = [
            require_dataset_type(dataset, WeightsDataset) for _, dataset in path_dataset_pairs if dataset
        ]
        file_paths = [path for path, dataset in path_dataset_pairs if dataset is None]
        if not file_paths:
            return ModelInputs(datasets, {}, [])
        from prs_spark.engine.importers.weights import WeightsOptions, import_scoring_files

        options = select_options(
            WeightsOptions, self._file_options, build=None, autosome_count=autosome_count
        )
        imported_weights = self._import_files(
            file_paths,
            WeightsDataset,
            lambda transaction: import_scoring_files(transaction, file_paths, options),
        )
        import_summary = ScoringFileSummary(
            read=imported_weights.summary["read"], notes=imported_weights.summary["notes"]
        )
        return ModelInputs(
            [*datasets, imported_weights], import_summary, imported_weights.summary["problems"]
        )

    def open_ancestry(
        self, source: PathInput, reference: PathsInput | None, autosome_count: int
    ) -> tuple[AncestryDataset, CohortDataset]:
        """Return an ancestry dataset and its reference cohort, from `reference` or else its recorded path."""
        ancestry = self.find_typed_dataset(source, AncestryDataset)
        if ancestry is None:
            raise InputError(
                f"{os.fspath(source)} is a file, and lacks the reference. "
                "Run `ancestry` with a directory as --out."
            )
        recorded_paths = ancestry.meta.reference
        require(
            reference or self._may_exist(recorded_paths[0]),
            f"{ancestry.label} was made with the reference {recorded_paths[0]}, which no longer exists. Give "
            "its new path with --reference.",
        )
        return ancestry, self.open_reference_cohort(
            reference or recorded_paths, ancestry.meta.reference_build, autosome_count
        )

    def open_frequency_dataset(self, source: TableInput, autosome_count: int) -> Dataset | None:
        """Open or import the dataset that gives allele frequencies. Return None for a frequency table."""
        if dataset := self.find_dataset(source):
            return dataset
        if resolve_main_file(to_path(source)):
            return self.open_reference_cohort(source, None, autosome_count)
        return None

    def begin_dataset[D: Dataset](
        self, output_path: PathInput, dataset_class: type[D], *, overwrite: bool, extend: bool = False
    ) -> DatasetTransaction[D]:
        """Begin the output dataset, and register its location and version with the staging area."""
        transaction = DatasetTransaction(
            self.executor, output_path, dataset_class, overwrite=overwrite, extend=extend
        )
        self._staging_area.output_path = transaction.location.path
        self._staging_area.dataset_version = transaction.dataset_version
        return transaction

    def begin_ld_dataset(self, output_path: PathInput, *, overwrite: bool) -> DatasetTransaction[LdPanel]:
        """Begin an LD dataset at `output_path`, which must not name a text file."""
        require(
            not is_table_file(os.fspath(output_path)),
            f"LD is a dataset, not a text file like {output_path}. Name a directory.",
        )
        return self.begin_dataset(output_path, LdPanel, overwrite=overwrite)

    def begin_output[D: Dataset](
        self, output_path: PathInput, dataset_class: type[D], *, overwrite: bool, extend: bool = False
    ) -> DatasetTransaction[D]:
        """Begin the output dataset at `output_path`, or in a staging directory if that names a text file.

        In the second case, `export_result` writes the file. The staged dataset backs the returned handle, so
        it is removed only when Python exits.
        """
        if not is_table_file(os.fspath(output_path)):
            return self.begin_dataset(output_path, dataset_class, overwrite=overwrite, extend=extend)
        from prs_spark.engine.exporters.results import validate_export_path

        require(
            not extend, f"{output_path} is a file, and only a dataset can be updated. Give --out a directory."
        )
        self._output_file = validate_export_path(os.fspath(output_path), dataset_class, overwrite)
        result_staging_area = StagingArea(self.executor, self._work_directory)
        self.set_staging_parent(self._output_file)
        result_staging_area.output_path = self._staging_area.output_path
        atexit.register(result_staging_area.remove_all)
        return DatasetTransaction(
            self.executor, result_staging_area.create_staging_path(dataset_class.list_tables), dataset_class
        )

    def set_staging_parent(self, output_file: str) -> None:
        """Put temporary tables in the directory of `output_file`, when running on a cluster."""
        self._staging_area.output_path = os.path.dirname(files.to_absolute_path(output_file))
        self._staging_area.dataset_version = 0

    def export_result[D: Dataset](self, dataset: D, include_coverage: bool = False) -> D:
        """Export `dataset` if `begin_output` was given a text file, and return the dataset."""
        if self._output_file:
            from prs_spark.engine.exporters.results import export_dataset

            dataset.label = self._output_file  # before the export, whose messages would name a temporary path
            export_dataset(dataset, self._output_file, include_coverage=include_coverage)
        return dataset

    def _is_remote_file_path(self, path: str) -> bool:
        """Return whether the remote `path` names input files, as opposed to a dataset.

        Spark and Python access an object store with separate credentials, and only one of them may be
        configured, so both are tried.
        """
        if _FILE_PATH_PATTERN.search(path):
            return True
        try:
            location = DatasetLocation.from_path(self.executor, path)
            if has_manifest_table(location):
                return False
        except Exception:
            if not files.exists(path) or files.exists(f"{path}/manifest"):
                raise
        return bool(files.exists(path) or resolve_main_file(path))

    def _import_files[D: Dataset](
        self, source: TablesInput, dataset_class: type[D], importer: Callable[[DatasetTransaction[D]], D]
    ) -> D:
        """Run `importer` into a temporary dataset, which is labelled with the paths in `source`."""
        from prs_spark.engine.importers.shuffled_source import DATAFRAME_LABEL

        with self.begin_temporary_dataset(dataset_class) as transaction:
            dataset = importer(transaction)
        paths = [DATAFRAME_LABEL] if is_frame(source) else expand_paths(source)
        if isinstance(dataset, CohortDataset):
            # The provenance has a placeholder for single-sample files, whose names are often sample IDs.
            recorded_paths = dataset.manifest.provenance["options"]["files"]
            paths = recorded_paths if recorded_paths[0].startswith("<") else paths
        dataset.label = paths[0] + (f" (and {len(paths) - 1} more)" if len(paths) > 1 else "")
        return dataset


def _list_import_options(options: Any) -> list[str]:
    """Return the fields of an importer's dataclass `options` that are set, except those of the genome."""
    return [
        name
        for name, value in asdict(options).items()
        if value and value != getattr(type(options), name) and name not in GenomeOptions.__optional_keys__
    ]


def _reject_import_options(dataset: Dataset, options: Any) -> None:
    """Raise `InputError` if any import option in `options` is set, since `dataset` is already imported."""
    for name in _list_import_options(options):
        raise InputError(
            f"{format_option(name)} applies when a file is imported, and {dataset.label} is a dataset. "
            "Leave it out, or import the file again with it."
        )


def _apply_matching_qc(cohort: CohortDataset, qc: QcDataset | None) -> CohortDataset:
    """Apply the exclusions of `qc` to `cohort`, if the two have any sample in common."""
    return qc.filter_cohort(cohort) if qc and qc.contains_any_sample(cohort.read_samples()) else cohort


def _has_delta_tables(directory: str) -> bool:
    """Return whether `directory` contains a manifest or any other Delta table."""
    return os.path.isdir(f"{directory}/manifest") or any(
        os.path.isdir(f"{directory}/{entry}/_delta_log") for entry in os.listdir(directory)
    )
