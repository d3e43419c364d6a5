"""The command line."""

import pytest
from support import make_variant_table, write_bed, write_weights

import prs_spark
from prs_spark.cli import main, parse_arguments


def test_cli_scores_valid_files_and_reports_problems_by_exit_status(executor, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bed("cohort", [[2, 1, 0]], sample_ids=["f 007", "f 7", "g 7"])
    write_weights("good.txt", make_variant_table(1), [1 / 3])
    (tmp_path / "bad.txt").write_text("no weights\n")
    arguments = [
        "score",
        "cohort.bed",
        "--weights",
        "good.txt",
        "bad.txt",
        "--out",
        "s.tsv",
        "--executor",
        "local",
        "--workdir",
        "work",
    ]

    for expected_status, expected_message in ((3, "bad.txt is not a scoring file"), (1, "s.tsv exists")):
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        assert exit_info.value.code == expected_status
        assert expected_message in "".join(capsys.readouterr())
    assert (tmp_path / "s.tsv").read_text().splitlines() == [
        "FID\tIID\tgood",
        "f\t007\t0.666666667",
        "f\t7\t0.333333333",
        "g\t7\t0.0",
    ]


def test_parse_arguments_maps_options_to_parameter_names():
    command_line = "fit --method lassosum --sumstats a --ld b --out c --lambda 0.1,0.2 --lambda 0.3"

    command_line += " --n-cases 5 --column effect_allele=ALT --plain"

    assert parse_arguments(command_line.split()) == {
        "function": prs_spark.fit,
        "method": "lassosum",
        "sumstats": [["a"]],
        "ld": [["b"]],
        "out": "c",
        "lambda_": [0.1, 0.2, 0.3],
        "n_cases": 5,
        "column": {"effect_allele": "ALT"},
        "plain": True,
    }
