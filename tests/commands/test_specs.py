"""Tests of the command specifications, and of the modules that each command imports."""

import inspect
import json
import os
import subprocess
import sys
from typing import get_args

import docstring_parser
import pytest
from support import make_variant_table, write_bed, write_weights

import prs_spark
from prs_spark import api
from prs_spark.arguments.command import get_spec
from prs_spark.cli import parse_arguments
from prs_spark.commands.registry import COMMAND_MODULES, load_command
from prs_spark.methods.registry import METHODS

GENOTYPE_DEFAULTS = {
    "sample": None,
    "sex": None,
    "field": None,
    "keep_filtered": False,
    "fasta": None,
    "absent_is_reference": False,
    "min_gq": None,
    "min_dp": None,
    "autosome_count": 22,
    "build": None,
}
GENOTYPE_COMMANDS = "import-genotypes import-sumstats qc ld gwas fit ancestry score combine explain".split()  # noqa: SIM905
LIST_MODULES_SCRIPT = """
import contextlib, io, json, sys
from prs_spark.cli import main

for argv in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            main(argv)
        except SystemExit as error:
            assert error.code == 0, argv
    print(json.dumps(list(sys.modules)))
"""


def list_imported_modules(*command_lines):
    """Run `command_lines` in one new process, and return the contents of `sys.modules` after each."""
    argument = json.dumps([list(map(str, argv)) for argv in command_lines])
    output = subprocess.check_output([sys.executable, "-c", LIST_MODULES_SCRIPT, argument], text=True)
    return [set(json.loads(line)) for line in output.splitlines()]


def test_help_imports_no_numerical_library():
    command_lines = [[name, "--help"] for name in COMMAND_MODULES if name != "fit"]

    first_command_modules, *_, all_modules = list_imported_modules(
        *command_lines, ["pack", "--help"], ["--help"]
    )

    assert first_command_modules & set(COMMAND_MODULES.values()) == {"prs_spark.commands.import_genotypes"}
    assert not all_modules & {"numpy", "polars", "pyarrow", "numba", "scipy", "pyspark"}


def test_command_imports_only_the_engine_modules_that_it_uses(executor, tmp_path):
    cohort = prs_spark.import_genotypes(executor, write_bed(tmp_path / "c", [[2, 1, 0]]), out=tmp_path / "c")
    weights_path = write_weights(tmp_path / "w.txt", make_variant_table(1), [0.5])
    weights = prs_spark.import_weights(executor, weights_path, out=tmp_path / "w")

    info_modules, score_modules = list_imported_modules(
        ["info", cohort.path, "--executor", "local"],
        ["score", cohort.path, "--weights", weights.path, "--out", tmp_path / "s", "--executor", "local"],
    )

    assert "prs_spark.engine" not in info_modules
    assert score_modules & set(COMMAND_MODULES.values()) == {
        "prs_spark.commands.info",
        "prs_spark.commands.score",
    }
    unused_packages = ["exporters", "ld", "fitting", "evaluation", "importers.sumstats", "importers.weights"]
    assert not score_modules & {f"prs_spark.engine.{name}" for name in unused_packages}
    assert not score_modules & {"prs_spark.pipeline", "prs_spark.methods.registry", "matplotlib", "pyspark"}

    # The first process may have compiled kernels, which imports SciPy. The second loads them from the cache.
    (cached_modules,) = list_imported_modules(
        ["score", cohort.path, "--weights", weights.path, "--out", tmp_path / "s2", "--executor", "local"]
    )
    assert not cached_modules & {"scipy.linalg", "scipy.special", "numba.np.npyimpl"}


def test_package_exports_every_name_of_the_api_module():
    assert sorted(api.__all__) == prs_spark.__all__
    assert all(getattr(prs_spark, name) is getattr(api, name) for name in api.__all__)


@pytest.mark.parametrize("command_name", COMMAND_MODULES)
def test_command_documents_every_option_and_marks_every_path(command_name):
    function = load_command(command_name)
    help_texts = {
        parameter.arg_name: parameter.description
        for parameter in docstring_parser.parse(function.__doc__).params
    }

    for option_name, parameter in get_spec(function).parameters.items():
        assert not help_texts[option_name].startswith("As for")
        assert parameter.is_path == (os.PathLike[str] in get_args(parameter.value_type)), option_name


@pytest.mark.parametrize("command_name", GENOTYPE_COMMANDS)
def test_genotype_command_accepts_every_genotype_option_with_its_default(command_name):
    parameters = inspect.signature(load_command(command_name)).parameters

    actual_defaults = {option_name: parameters[option_name].default for option_name in GENOTYPE_DEFAULTS}
    assert actual_defaults == GENOTYPE_DEFAULTS


def test_method_option_names_do_not_collide_with_those_of_fit():
    fit_option_names = set(get_spec(prs_spark.fit).parameters)

    for method in METHODS.values():
        assert not fit_option_names & set(inspect.signature(method.options).parameters)


def test_parse_arguments_converts_shared_options_to_their_types():
    actual_arguments = parse_arguments(
        ["ld", "c.vcf", "--out", "ld", "--field", "GT", "--min-gq", "20", "--keep-filtered"]
    )

    assert actual_arguments == {
        "function": prs_spark.ld,
        "cohort": ["c.vcf"],
        "out": "ld",
        "field": "GT",
        "min_gq": 20,
        "keep_filtered": True,
    }


def test_command_raises_type_error_for_an_unknown_keyword(executor):
    with pytest.raises(TypeError, match="min_qg"):
        prs_spark.ld(executor, "c.vcf", out="ld", min_qg=20)
