"""The steps that steps.py times. At scale 1, most take 2 to 8 seconds on two cores."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from step_inputs import TRAIT_COUNT, StepInputs
from step_plan import Call, Step, StoredDataset

_SHAPES = {  # samples and variants at scale 1
    "bed": (131_072, 131_072),
    "array": (131_072, 32_768),
    "pgen": (32_768, 65_536),
    "bgen": (32_768, 16_384),
    "vcf": (4096, 49_152),
    "families": (12_288, 50_176),
}


def store_output(function: str, source: Path, **options: object) -> StoredDataset:
    """Return the dataset that `function` creates from `source`."""
    name = f"{source.parts[-3]}_{source.parent.name}_{source.stem}_{function}"
    return StoredDataset(name, Call(function, source, **options))


def write_genotypes(inputs: StepInputs, layout: str) -> Path:
    shape = inputs.scale_shape(*_SHAPES[layout])
    if layout == "bed":
        return inputs.write_hard_calls(*shape)
    suffix = "bed" if layout in ("array", "families") else layout
    return inputs.write_genotypes(layout, *shape) / f"genotypes.{suffix}"


def store_cohort(inputs: StepInputs, layout: str) -> StoredDataset:
    return store_output("import_genotypes", write_genotypes(inputs, layout))


def store_models(inputs: StepInputs, layout: str, model_count: int, term_count: int = 0) -> StoredDataset:
    """Return models on the variants of `layout`, which are dense if `term_count` is 0."""
    _, variant_count = inputs.scale_shape(*_SHAPES[layout])
    directory = inputs.write_models(variant_count, model_count, term_count)
    return store_output("import_weights", directory / "models.txt")


def format_shape(inputs: StepInputs, layout: str) -> str:
    return "{:,} x {:,}".format(*inputs.scale_shape(*_SHAPES[layout]))


def define_import(layout: str, inputs: StepInputs) -> Step:
    return Step(format_shape(inputs, layout), Call("import_genotypes", write_genotypes(inputs, layout)))


def define_sumstats_import(inputs: StepInputs) -> Step:
    row_count = inputs.scale_count(1_500_000, 1000)
    directory = inputs.write_sumstats(row_count)
    cohort = store_output("import_genotypes", directory / "cohort.bed")
    return Step(f"{row_count:,} rows", Call("import_sumstats", directory / "gwas.tsv.gz", cohort=cohort))


def define_panel_import(inputs: StepInputs) -> Step:
    variant_count = inputs.scale_count(88_000, 4000)
    directory = inputs.write_published_panel(variant_count)
    return Step(f"{variant_count:,} variants", Call("import_ld", directory / "panel"))


def define_gvcf_score(inputs: StepInputs) -> Step:
    line_count = inputs.scale_count(750_000, 15_000)
    directory = inputs.write_gvcf(line_count)
    files = {"fasta": directory / "genome.fa", "weights": directory / "catalog"}
    call = Call("score", directory / "person.g.vcf.gz", **files)
    return Step(f"{line_count:,} lines, 100 scoring files", call, "scores.tsv")


def define_score(layout: str, model_count: int, inputs: StepInputs, term_count: int = 0) -> Step:
    weights = store_models(inputs, layout, model_count, term_count)
    size = f"{format_shape(inputs, layout)}, {model_count} x {term_count or 'all'} weights"
    return Step(size, Call("score", store_cohort(inputs, layout), weights=weights))


def define_catalog_score(inputs: StepInputs) -> Step:
    _, variant_count = inputs.scale_shape(*_SHAPES["bed"])
    model_count = inputs.scale_count(200, 20)
    weights = store_output("import_weights", inputs.write_catalog(variant_count, model_count))
    call = Call("score", store_cohort(inputs, "bed"), weights=weights)
    return Step(f"{format_shape(inputs, 'bed')}, {model_count} models", call)


def define_batch_score(inputs: StepInputs) -> Step:
    shape = inputs.scale_shape(*_SHAPES["bed"])
    batch_count = inputs.scale_count(16, 2)
    directory = inputs.write_batches(batch_count, *shape)
    imports = [
        Call("import_genotypes", directory / f"batch{index}.bed", append=index > 0)
        for index in range(batch_count)
    ]
    call = Call("score", StoredDataset(directory.name, *imports), weights=store_models(inputs, "bed", 1))
    return Step(f"{batch_count} batches of 1,000 x {shape[1]:,}", call)


def define_cohort_step(
    function: str, layout: str, inputs: StepInputs, output_name: str | None = "output", **options: object
) -> Step:
    call = Call(function, store_cohort(inputs, layout), **options)
    return Step(format_shape(inputs, layout), call, output_name)


def define_explain(inputs: StepInputs) -> Step:
    weights = store_models(inputs, "bed", 1)
    return define_cohort_step("explain", "bed", inputs, weights=weights, sample_id="s7")


def define_ancestry(inputs: StepInputs) -> Step:
    directory = inputs.write_reference(*inputs.scale_shape(2048, _SHAPES["bed"][1]))
    files = {"reference": directory / "reference.bed", "labels": directory / "labels.tsv"}
    return define_cohort_step("ancestry", "bed", inputs, **files)


def define_gwas(traits: list[str], variant_divisor: int, inputs: StepInputs) -> Step:
    sample_count, variant_count = inputs.scale_shape(*_SHAPES["bed"])
    selected_count = variant_count // variant_divisor
    directory = inputs.write_phenotypes(sample_count)
    files = {"pheno": directory / "pheno.tsv", "covar": directory / "covar.tsv"}
    files["extract"] = inputs.write_variant_list(variant_count, selected_count) / "ids.txt"
    call = Call("gwas", store_cohort(inputs, "bed"), trait=traits, **files)
    return Step(f"{sample_count:,} x {selected_count:,}", call)


def define_ld(inputs: StepInputs) -> Step:
    variant_count = inputs.scale_count(24_000, 1000)
    panel = store_output("import_genotypes", inputs.write_study(variant_count) / "panel.bed")
    return Step(f"2,000 x {variant_count:,}", Call("ld", panel))


def define_fit(method: str, variant_count: int, inputs: StepInputs, is_tuned: bool = False) -> Step:
    variant_count = inputs.scale_count(variant_count, 1000)
    directory = inputs.write_study(variant_count)
    options = {
        "sumstats": store_output("import_sumstats", directory / "gwas.tsv"),
        "ld": store_output("ld", directory / "panel.bed"),
    }
    if is_tuned:
        tune = store_output("import_genotypes", directory / "tune.bed")
        options |= {"tune": tune, "pheno": directory / "tune.tsv", "trait": "y"}
    return Step(f"{variant_count:,} variants", Call("fit", method=method, **options))


def define_joint_fit(inputs: StepInputs) -> Step:
    variant_count = inputs.scale_count(12_000, 1000)
    directory = inputs.write_study(variant_count)
    sumstats = [store_output("import_sumstats", directory / name) for name in ("gwas_a.tsv", "gwas_b.tsv")]
    panels = [store_output("ld", directory / name) for name in ("panel.bed", "panel_b.bed")]
    return Step(f"2 GWAS of {variant_count:,} variants", Call("fit", sumstats=sumstats, ld=panels))


def define_plr(inputs: StepInputs) -> Step:
    variant_count = inputs.scale_count(24_000, 1000)
    directory = inputs.write_study(variant_count)
    train = store_output("import_genotypes", directory / "train.bed")
    call = Call("fit", method="plr", train=train, pheno=directory / "train.tsv", trait="y")
    return Step(f"10,000 x {variant_count:,}", call)


def define_sequence_fit(inputs: StepInputs, trait_count: int = 1, is_annotated: bool = False) -> Step:
    variant_count = inputs.scale_count(24_000, 1000)
    directory = inputs.write_sequence_study(variant_count)
    call = Call(
        "fit",
        sumstats=[store_output("import_sumstats", directory / f"gwas{n}.tsv") for n in range(trait_count)],
        ld=store_output("ld", directory / "panel.bed"),
        annotations=directory / "annotations.txt" if is_annotated else None,
        all_traits=trait_count > 1,
    )
    return Step(f"{trait_count} GWAS of {variant_count:,} variants at sequence density", call)


def store_scores(inputs: StepInputs) -> tuple[StoredDataset, Path, int]:
    """Return the scores of 50 models, the directory of their traits, and their sample count."""
    sample_count = inputs.scale_count(262_144, 4096)
    directory = inputs.write_outcomes(sample_count, 50, inputs.scale_count(100, 10))
    scores = store_output("score", directory / "genotypes.bed", weights=directory / "models.tsv")
    return scores, directory, sample_count


def define_score_export(inputs: StepInputs) -> Step:
    scores, _, sample_count = store_scores(inputs)
    return Step(f"{sample_count:,} samples x 50 models", Call("export", scores), "scores.tsv")


def define_evaluation(
    model_count: int, inputs: StepInputs, pheno: str = "pheno.tsv", **options: object
) -> Step:
    scores, directory, sample_count = store_scores(inputs)
    files = {"pheno": directory / pheno, "covar": directory / "covar.tsv"}
    call = Call("evaluate", scores, model=[f"m{n}" for n in range(model_count)], **files, **options)
    return Step(f"{sample_count:,} samples x {model_count} of 50 models", call)


def define_combine(inputs: StepInputs) -> Step:
    sample_count = inputs.scale_count(24_576, 2048)
    model_count = inputs.scale_count(300, 30)
    directory = inputs.write_tuning(sample_count, model_count)
    call = Call(
        "combine",
        weights=store_output("import_weights", directory / "catalog"),
        tune=store_output("import_genotypes", directory / "genotypes.bed"),
        pheno=directory / "pheno.tsv",
        covar=directory / "covar.tsv",
        trait="y",
    )
    return Step(f"{sample_count:,} samples x {model_count} models", call)


# Steps that allocate most on the driver come last, since a session keeps part of that memory.
STEPS: dict[str, Callable[[StepInputs], Step]] = {
    **{f"import-{name}": partial(define_import, name) for name in ("bed", "array", "pgen", "bgen", "vcf")},
    "score-dosages-1": partial(define_score, "pgen", 1),
    "score-dosages-128": partial(define_score, "pgen", 128),
    "score-sparse": partial(define_score, "bed", 1, term_count=100),
    "score-catalog": define_catalog_score,
    "score-array-1": partial(define_score, "array", 1),
    "score-array-16": partial(define_score, "array", 16),
    "score-batches": define_batch_score,
    "explain": define_explain,
    "check": partial(define_cohort_step, "check", "bed", output_name=None),
    "qc-statistics": partial(define_cohort_step, "qc", "bed", relatives=False),
    "qc-relatives": partial(define_cohort_step, "qc", "families"),
    "export-bed": partial(define_cohort_step, "export", "bed", output_name="genotypes.bed"),
    "gwas-linear-1": partial(define_gwas, ["y0"], 2),
    "gwas-linear-16": partial(define_gwas, [f"y{index}" for index in range(16)], 4),
    "gwas-logistic": partial(define_gwas, ["case"], 16),
    "ld": define_ld,
    "fit-ridge": partial(define_fit, "ridge", 24_000),
    "fit-lassosum": partial(define_fit, "lassosum", 24_000, is_tuned=True),
    "fit-sct": partial(define_fit, "sct", 24_000, is_tuned=True),
    "fit-ldpred2-auto": partial(define_fit, "ldpred2-auto", 12_000),
    "fit-ldpred2-grid": partial(define_fit, "ldpred2-grid", 12_000, is_tuned=True),
    "fit-prs-cs": partial(define_fit, "prs-cs", 12_000),
    "fit-auto": define_sequence_fit,
    "fit-annotations": partial(define_sequence_fit, is_annotated=True),
    "fit-traits": partial(define_sequence_fit, trait_count=TRAIT_COUNT),
    "fit-several-gwas": define_joint_fit,
    "fit-plr": define_plr,
    "import-ld": define_panel_import,
    "ancestry": define_ancestry,
    "combine": define_combine,
    "export-scores": define_score_export,
    "evaluate-quantitative": partial(define_evaluation, 50, trait="y", by="sex"),
    "evaluate-binary": partial(define_evaluation, 16, trait="case", by="sex"),
    "evaluate-survival": partial(define_evaluation, 16, trait="event", time="days"),
    "evaluate-100-outcomes": partial(define_evaluation, 1, pheno="many.tsv", all_traits=True),
    "import-sumstats": define_sumstats_import,
    "score-gvcf": define_gvcf_score,
}
