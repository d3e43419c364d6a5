"""The table of the dialects of GWAS summary statistics.

Column names are regular expressions, matched against names from `normalise_column_name`. In a field's
pattern, `a|b` selects the first alternative that the header has, and `{x}` stands for one study of a
multi-study file.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# The fields that `--column` can name, each with the column names that denote it in any dialect.
HEADER_PATTERN_BY_FIELD = {
    "chrom": "chromosome|chrom|chr|chr_name|hg19chrc",
    "pos": "base_pair_location|pos|position|bp|chr_position",
    "id": "rsid|rs_id|rsids|snp|snpid|snp_id|markername|markerid|marker|id|variant_id|variant",
    "effect_allele": "effect_allele|effectallele|ea|tested_allele|coded_allele",
    "other_allele": "other_allele|otherallele|oa|nea|non_effect_allele|noneffect_allele|non_coded_allele",
    "beta": "beta|b|effect|effect_size|log_or|logor|log_odds",
    "odds_ratio": "odds_ratio|or|hazard_ratio|hr",
    "se": r"standard_error|se|stderr|sebeta|log\(or\)_se",
    "z": "z|zscore|z_score|z_stat|t_stat",
    "p": "p_value|p|pval|pvalue|p_val",
    "neg_log10_p": "neg_log_10_p_value|neg_log10_p|mlogp",
    "ci_lower": "ci_lower|l95|or_95l",
    "ci_upper": "ci_upper|u95|or_95u",
    "n": "n|obs_ct|nmiss|n_total|totaln|totalsamplesize|sample_size|samplesize",
    "n_cases": "n_cases|n_case|ncase|ncases|num_cases|nca|ncas",
    "n_controls": "n_controls|n_control|n_ctrl|ncontrol|ncontrols|num_controls|nco|ncon",
    "n_effective": "n_effective|neff|n_eff",
    "n_half": "neff_half|neffdiv2",
    "frequency": "effect_allele_frequency|effect_allele_freq|eaf",
    "frequency_cases": "",
    "frequency_controls": "",
    "info": "info|impinfo|imputationinfo|mach_r2",
    "trait": "",
}
_A1_A2 = {"effect_allele": "a1", "other_allele": "a2"}
_ALT_REF = {"effect_allele": "alt", "other_allele": "ref"}


@dataclass(frozen=True)
class SumstatsDialect:
    """The header by which a tool's or consortium's format is recognised, and how its columns are read."""

    name: str
    signature: str  # space-separated patterns, each of which must match a column name
    column_patterns: Mapping[str, str] = field(default_factory=dict)  # overrides HEADER_PATTERN_BY_FIELD
    allowed_extra_pattern: str | None = None  # if given, the only other names that the header may have
    log_odds_marker: str = ""  # a name whose presence means that effects are log odds
    is_linear: bool = False  # effects are linear, even for a 0/1 trait
    has_ambiguous_scale: bool = False  # the header is the same for log odds as for a quantitative trait
    build: str | None = None
    code_25: str = "X"  # the chromosome that the numeric code 25 denotes
    preferred_studies: tuple[str, ...] = ()  # the preferred values of {x}

    def matches_header(self, column_names: list[str]) -> bool:
        """Return whether the normalised `column_names` have the signature, and no disallowed extra column."""
        required_patterns = self.signature.split()
        if not all(
            any(re.fullmatch(pattern, name) for name in column_names) for pattern in required_patterns
        ):
            return False
        return self.allowed_extra_pattern is None or all(
            re.fullmatch("|".join([*required_patterns, self.allowed_extra_pattern]), name)
            for name in column_names
        )


# The first matching dialect is used, so a dialect must precede any whose signature it contains.
DIALECTS = (
    SumstatsDialect(
        "GWAS-VCF",
        "chrom pos id ref alt qual filter info format",
        {**_ALT_REF, "info": "", "format": "format", "annotations": "info"},
    ),
    SumstatsDialect(
        "GWAS Catalog, old harmonised",
        "hm_effect_allele hm_other_allele hm_pos",
        {
            name: f"hm_{name}"
            for name in (
                "chrom",
                "pos",
                "effect_allele",
                "other_allele",
                "beta",
                "odds_ratio",
                "ci_lower",
                "ci_upper",
            )
        }
        | {"id": "hm_rsid", "frequency": "hm_effect_allele_frequency", "z": "", "hm_code": "hm_code"},
        code_25="MT",
    ),
    SumstatsDialect(
        "GWAS Catalog, harmonised",
        "chromosome base_pair_location effect_allele other_allele hm_code",
        {"hm_code": "hm_code"},
        code_25="MT",
    ),
    SumstatsDialect("GWAS-SSF", "chromosome base_pair_location effect_allele other_allele", code_25="MT"),
    SumstatsDialect(
        "plink2",
        "id ref alt a1 obs_ct",
        {
            "effect_allele": "a1",
            "other_allele": "omitted|ax",
            "ref": "ref",
            "alt": "alt",
            "frequency": "a1_freq",
        }
        | {"neg_log10_p": "neg_log10_p|log10_p", "test": "test", "error": "errcode"},
        log_odds_marker=r"z_stat|z_or_f_stat|firth\?",
    ),
    SumstatsDialect(
        "PLINK 1.9 assoc",
        "chr snp bp a1 f_a f_u a2 or",
        {**_A1_A2, "frequency_cases": "f_a", "frequency_controls": "f_u"},
    ),
    SumstatsDialect(
        "PLINK 1.9 regression", "chr snp bp a1 test nmiss stat", {**_A1_A2, "z": "stat", "test": "test"}
    ),
    SumstatsDialect(
        "REGENIE",
        "chrom genpos id allele0 allele1 beta se log10p",
        {"pos": "genpos", "effect_allele": "allele1", "other_allele": "allele0", "frequency": "a1freq"}
        | {"neg_log10_p": "log10p", "test": "test", "error": "extra", "chisq": "chisq"},
        log_odds_marker="a1freq_cases|n_cases",
        has_ambiguous_scale=True,
    ),
    SumstatsDialect(
        "SAIGE",
        "chr pos allele1 allele2 af_allele2 beta se",
        {"effect_allele": "allele2", "other_allele": "allele1", "frequency": "af_allele2"},
        log_odds_marker="p_value_na",
    ),
    SumstatsDialect(
        "BOLT-LMM",
        "snp chr bp allele1 allele0 a1freq beta se p_bolt_lmm_inf|p_linreg",
        {"effect_allele": "allele1", "other_allele": "allele0", "frequency": "a1freq", "p": ""},
        is_linear=True,
    ),
    SumstatsDialect(
        "METAL",
        "markername allele1 allele2 direction effect|zscore",
        {
            "effect_allele": "allele1",
            "other_allele": "allele2",
            "frequency": "freq1",
            "n": HEADER_PATTERN_BY_FIELD["n"] + "|weight",
            "log10_p": r"log\(p\)",
        },
    ),
    SumstatsDialect(
        "fastGWA",
        "chr snp pos a1 a2 n af1 beta se p",
        {**_A1_A2, "frequency": "af1", "converged": "converge"},
        log_odds_marker="p_nospa",
    ),
    SumstatsDialect(
        "PGC daner",
        r"snp a1 a2 frq_a_\d+ frq_u_\d+ or",
        {**_A1_A2, "frequency_cases": r"frq_a_\d+", "frequency_controls": r"frq_u_\d+"},
    ),
    SumstatsDialect("PGC daner", "snp|snpid a1 a2 info or se p ngt|nca", _A1_A2),
    SumstatsDialect(
        "PGC VCF-like",
        "chrom pos id a1|ea a2|nea ncas ncon",
        {
            "effect_allele": "a1|ea",
            "other_allele": "a2|nea",
            "frequency_cases": "fcas",
            "frequency_controls": "fcon",
        },
        log_odds_marker="beta",
    ),
    SumstatsDialect(
        "FinnGen meta-analysis",
        "chr pos ref alt all_inv_var_meta_beta",
        {
            **_ALT_REF,
            "beta": "{x}_beta",
            "se": "{x}_sebeta",
            "p": "{x}_p|{x}_pval",
            "neg_log10_p": "{x}_mlogp",
            "frequency": "{x}_af_alt",
        },
        log_odds_marker=".*_af_alt_cases",
        build="GRCh38",
        preferred_studies=("all_inv_var_meta",),
    ),
    SumstatsDialect(
        "FinnGen",
        "chrom pos ref alt rsids pval beta sebeta",
        {**_ALT_REF, "frequency": "af_alt|maf"},
        log_odds_marker="af_alt_cases|maf_cases",
        build="GRCh38",
    ),
    SumstatsDialect(
        "Neale UK Biobank",
        "variant n_complete_samples|ncompletesamples ac ytx beta se",
        {"variant": "variant", "n": "n_complete_samples|ncompletesamples", "count": "ac"},
        is_linear=True,
        build="GRCh37",
    ),
    SumstatsDialect(
        "Pan-UKB",
        "chr pos ref alt beta_.+ se_.+ low_confidence_.+",
        {
            **_ALT_REF,
            "beta": "beta_{x}",
            "se": "se_{x}",
            "neg_log10_p": "neglog10_pval_{x}",
            "frequency": "af_{x}",
        }
        | {"frequency_cases": "af_cases_{x}", "frequency_controls": "af_controls_{x}"},
        log_odds_marker="af_cases_.+",
        build="GRCh37",
        preferred_studies=("meta_hq", "meta"),
    ),
    SumstatsDialect(
        "GIANT",
        "markername allele1 allele2 freq_allele1_hapmapceu b se",
        {"effect_allele": "allele1", "other_allele": "allele2", "frequency": "freq_allele1_hapmapceu"},
    ),
    SumstatsDialect("GIANT", "snp a1 a2 freq1_hapmap b se", {**_A1_A2, "frequency": "freq1_hapmap"}),
    SumstatsDialect(
        "GIANT",
        "snp tested_allele other_allele freq_tested_allele(_in_hrs)?",
        {"frequency": "freq_tested_allele(_in_hrs)?"},
    ),
    SumstatsDialect("GIANT", "snpid rsid chr pos effect_allele other_allele effect_allele_freq"),
    SumstatsDialect("SSGAC", "markername chr pos a1 a2 eaf beta se pval", _A1_A2, allowed_extra_pattern=""),
    SumstatsDialect(
        "COJO", "snp a1 a2 freq b se p n", {**_A1_A2, "frequency": "freq"}, allowed_extra_pattern=""
    ),
    SumstatsDialect("LDSC", "snp a1 a2 z n", {**_A1_A2, "frequency": "frq"}, allowed_extra_pattern="frq"),
    SumstatsDialect("PRS-CS", "snp a1 a2 beta|or se|p", _A1_A2, allowed_extra_pattern=""),
    SumstatsDialect("plain column names", ""),
)
