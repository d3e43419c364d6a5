"""Annotations that mark a command's parameters as input or output paths, and declare their content."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any

from prs_spark.formats.files import GenotypesInput, IdsInput, PathInput, PathsInput, TableInput, TablesInput

if TYPE_CHECKING:
    from prs_spark.methods.core.method import FitMethod


class InputContent(Enum):
    """What an input holds if it is not a dataset. A dry run opens it with the matching reader."""

    OTHER = auto()
    GENOTYPES = auto()  # to which the command's options of genotype files apply
    REFERENCE_GENOTYPES = auto()
    FREQUENCIES = auto()
    LD_PANEL = auto()
    SUMSTATS = auto()
    WEIGHTS = auto()
    SAMPLE_TABLE = auto()
    SAMPLE_LIST = auto()
    VARIANT_LIST = auto()
    LD_BLOCKS = auto()
    INCIDENCE = auto()
    CHAIN = auto()


@dataclass(frozen=True)
class InputPath:
    """Marks a parameter whose paths the command reads, and with `is_modified` also changes in place."""

    content: InputContent = InputContent.OTHER
    is_modified: bool = False


@dataclass(frozen=True)
class OutputPath:
    """Marks a parameter whose path the command writes.

    Attributes:
        list_files: Returns the files that are written for a path, if the output is never a dataset.
        step_default: The template of a pipeline step's path, with the fields `directory` and `step`, and
            `dataset` for the step's dataset in the directory or schema. With None, there is no default.
    """

    list_files: Callable[[str], list[str]] | None = None
    step_default: str | None = None


@dataclass(frozen=True)
class WorkPath:
    """Marks the parameter that names the directory of temporary data."""


@dataclass(frozen=True)
class RepeatableOption:
    """Marks a list parameter that may be given several times, and is then a list of lists."""


@dataclass(frozen=True)
class MethodChoice:
    """Marks the parameter that selects one of `load_methods()`, whose options the command takes too."""

    load_methods: "Callable[[], Mapping[str, FitMethod[Any]]]"


@dataclass(frozen=True)
class SharedOption:
    """The help text of an option that several commands take, and in a `TypedDict` its default."""

    help_text: str
    default: Any = None


InputFile = Annotated[PathInput, InputPath()]
InputFiles = Annotated[PathsInput, InputPath()]
InputTable = Annotated[TableInput, InputPath()]
ModifiedDataset = Annotated[PathInput, InputPath(is_modified=True)]
GenotypeInput = Annotated[GenotypesInput, InputPath(InputContent.GENOTYPES)]
PanelInput = Annotated[PathsInput, InputPath(InputContent.GENOTYPES)]
ReferenceInput = Annotated[PathsInput, InputPath(InputContent.REFERENCE_GENOTYPES)]
FrequencyInput = Annotated[TableInput, InputPath(InputContent.FREQUENCIES)]
SumstatsInput = Annotated[TablesInput, InputPath(InputContent.SUMSTATS)]
WeightsInput = Annotated[TablesInput, InputPath(InputContent.WEIGHTS)]
BlocksInput = Annotated[TableInput, InputPath(InputContent.LD_BLOCKS)]
SampleTable = Annotated[TableInput, InputPath(InputContent.SAMPLE_TABLE)]
SampleList = Annotated[IdsInput, InputPath(InputContent.SAMPLE_LIST)]
VariantList = Annotated[IdsInput, InputPath(InputContent.VARIANT_LIST)]
OutputDataset = Annotated[PathInput, OutputPath(step_default="{dataset}")]
WorkDirectory = Annotated[
    PathInput,
    WorkPath(),
    SharedOption(
        "The directory for temporary data, which is deleted when the command ends. Default: TMPDIR on one "
        "machine; on a cluster, the directory or schema of --out."
    ),
]
