"""The HTML report of a quality control run."""

from prs_spark import plots
from prs_spark.datasets.qc import QcDataset
from prs_spark.report.pages import figure_to_data_uri, write_page

_SAMPLE_FIGURE_CAPTIONS = {
    "sample_call_rate": "Sample call rate, over the variants with a high call rate.",
    "heterozygosity": "Heterozygosity. Contaminated samples lie to the left, and poorly genotyped or inbred "
    "samples to the right. Beyond a threshold, only outliers within their group fail.",
    "sex": "Genetic vs reported sex. Samples below the first threshold are inferred female, and those above "
    "the second male, if chromosome X has enough variants.",
    "kinship": "Kinship of related pairs. The lines are the lower bounds for third-, second- and "
    "first-degree relatives, and for duplicates.",
}
_VARIANT_FIGURE_CAPTIONS = {
    "variant_call_rate": "Variant call rate.",
    "frequency": "Allele frequencies.",
    "info": "Imputation INFO score: the ratio of the observed to the expected dosage variance.",
    "hardy_weinberg": "Hardy-Weinberg exact test. With groups, the minimum P value over the groups.",
}


def write_qc_report(qc: QcDataset, output_path: str) -> None:
    """Write the summary and the histograms of `qc` as an HTML page at `output_path`."""

    def render_figures(captions_by_figure: dict[str, str]) -> list[tuple[str, str]]:
        return [
            (caption, figure_to_data_uri(plots.qc(qc, figure_name)))
            for figure_name, caption in captions_by_figure.items()
            if figure_name in qc.meta.figures
        ]

    provenance = {key: value for key, value in qc.manifest.provenance.items() if key != "steps"}
    write_page(
        output_path,
        "qc.html",
        summary=qc.summary,
        sample_figures=render_figures(_SAMPLE_FIGURE_CAPTIONS),
        variant_figures=render_figures(_VARIANT_FIGURE_CAPTIONS),
        provenance=provenance,
    )
