"""One GWAS in every dialect, written from each tool's documented header.

Each column is specified as `HEADER=field`: a field that `_derive_fields` computes, or else a constant.
"""

import numpy as np
import polars as pl
from scipy.stats import norm
from support import make_variant_table

GWAS_SAMPLE_SIZE = 4000
GWAS_SSF_COLUMNS = "chromosome=chrom base_pair_location=pos effect_allele=a1 other_allele=a2 beta=beta standard_error=se effect_allele_frequency=f p_value=p"
COLUMNS_BY_DIALECT = {
    "GWAS-SSF": f"{GWAS_SSF_COLUMNS} rsid=id n=n",
    "GWAS Catalog, harmonised": f"{GWAS_SSF_COLUMNS} rsid=id n=n hm_coordinate_conversion=lo hm_code=10 variant_id=variant",
    "GWAS Catalog, old harmonised": "hm_variant_id=variant hm_rsid=id hm_chrom=chrom hm_pos=pos hm_other_allele=a2 hm_effect_allele=a1 hm_beta=beta hm_odds_ratio=NA hm_effect_allele_frequency=f hm_code=11 chromosome=9 base_pair_location=9 variant_id=id effect_allele=a2 other_allele=a1 effect_allele_frequency=other_f p_value=p beta=negated_beta standard_error=se",
    "plink2": "#CHROM=chrom POS=pos ID=id REF=ref ALT=alt A1=a1 TEST=ADD OBS_CT=n BETA=beta SE=se T_STAT=z P=p ERRCODE=.",
    "plink2 current": "#CHROM=chrom POS=pos ID=id REF=ref ALT=alt PROVISIONAL_REF?=N A1=a1 OMITTED=a2 A1_FREQ=f FIRTH?=N TEST=ADD OBS_CT=n OR=odds_ratio LOG(OR)_SE=se Z_STAT=z NEG_LOG10_P=mlogp ERRCODE=.",
    "PLINK 1.9 assoc": "CHR=chrom SNP=id BP=pos A1=a1 F_A=f F_U=f A2=a2 CHISQ=1 P=p OR=odds_ratio",
    "PLINK 1.9 regression": "CHR=chrom SNP=id BP=pos A1=a1 TEST=ADD NMISS=n BETA=beta STAT=z P=p",
    "REGENIE": "CHROM=chrom GENPOS=pos ID=id ALLELE0=a2 ALLELE1=a1 A1FREQ=f INFO=1 N=n TEST=ADD BETA=beta SE=se CHISQ=1 LOG10P=mlogp EXTRA=NA",
    "SAIGE": "CHR=chrom POS=pos MarkerID=id Allele1=a2 Allele2=a1 AC_Allele2=allele_count AF_Allele2=f MissingRate=0 BETA=beta SE=se Tstat=7 var=1 p.value=p p.value.NA=0.5 Is.SPA=false AF_case=f AF_ctrl=f N_case=half_n N_ctrl=half_n",
    "BOLT-LMM": "SNP=id CHR=chrom BP=pos GENPOS=0.1 ALLELE1=a1 ALLELE0=a2 A1FREQ=f F_MISS=0 BETA=beta SE=se P_BOLT_LMM_INF=p P_BOLT_LMM=0.5",
    "METAL": "MarkerName=id Allele1=lower1 Allele2=lower2 Freq1=f FreqSE=0 Effect=beta StdErr=se log(P)=logp Direction=+?",
    "METAL sample size": "MarkerName=id Allele1=lower1 Allele2=lower2 Weight=n Zscore=z P-value=p Direction=+-",
    "fastGWA": "CHR=chrom SNP=id POS=pos A1=a1 A2=a2 N=n AF1=f BETA=beta SE=se P=p",
    "fastGWA binary": "CHR=chrom SNP=id POS=pos A1=a1 A2=a2 N=n AF1=f T=3 SE_T=2 P_noSPA=0.5 BETA=beta SE=se P=p CONVERGE=1",
    "COJO": "SNP=id A1=a1 A2=a2 freq=f b=beta se=se p=p N=n",
    "LDSC": "SNP=id N=n Z=z A1=a1 A2=a2",
    "PGC daner": "CHR=chrom SNP=id BP=pos A1=a1 A2=a2 FRQ_A_2000=f FRQ_U_2000=f INFO=1 OR=odds_ratio SE=se P=p ngt=0 Nca=half_n Nco=half_n Neff_half=half_n",
    "PGC daner 2014": "hg19chrc=chrom snpid=id a1=a1 a2=a2 bp=pos info=1 or=odds_ratio se=se p=p ngt=0",
    "PGC VCF-like": "#CHROM=chrom POS=pos ID=id A1=a1 A2=a2 BETA=beta SE=se PVAL=p NGT=0 FCAS=f FCON=f IMPINFO=1 NEFFDIV2=half_n NCAS=half_n NCON=half_n DIRE=+",
    "PGC VCF-like 2022": "CHROM=chrom ID=id POS=pos A1=a1 A2=a2 FCAS=f FCON=f IMPINFO=1 BETA=beta SE=se PVAL=p NCAS=half_n NCON=half_n NEFF=half_n",
    "FinnGen": "#chrom=chrom pos=pos ref=a2 alt=a1 rsids=id nearest_genes=X pval=p mlogp=mlogp beta=beta sebeta=se af_alt=f af_alt_cases=f af_alt_controls=f",
    "FinnGen meta-analysis": "#CHR=chrom POS=pos REF=a2 ALT=a1 SNP=variant fg_beta=9 fg_sebeta=9 fg_af_alt=other_f all_meta_N=3 all_inv_var_meta_beta=beta all_inv_var_meta_sebeta=se all_inv_var_meta_p=p",
    "Neale UK Biobank": "variant=variant minor_allele=a2 minor_AF=0.1 low_confidence_variant=false n_complete_samples=n AC=allele_count ytx=1 beta=beta se=se tstat=z pval=p",
    "Pan-UKB": "chr=chrom pos=pos ref=a2 alt=a1 af_meta=f beta_meta=beta se_meta=se neglog10_pval_meta=mlogp af_EUR=other_f beta_EUR=9 se_EUR=9 low_confidence_EUR=false",
    "GIANT 2014": "MarkerName=id Allele1=a1 Allele2=a2 Freq.Allele1.HapMapCEU=f b=beta SE=se p=p N=n",
    "GIANT 2015": "SNP=id A1=a1 A2=a2 Freq1.Hapmap=f b=beta se=se p=p N=n",
    "GIANT 2018": "CHR=chrom POS=pos SNP=id Tested_Allele=a1 Other_Allele=a2 Freq_Tested_Allele_in_HRS=f BETA=beta SE=se P=p N=n",
    "GIANT 2022": "SNPID=variant RSID=id CHR=chrom POS=pos EFFECT_ALLELE=a1 OTHER_ALLELE=a2 EFFECT_ALLELE_FREQ=f BETA=beta SE=se P=p N=n",
    "GWAS-VCF": "#CHROM=chrom POS=pos ID=id REF=a2 ALT=a1 QUAL=. FILTER=PASS INFO=. FORMAT=format_keys height=format_values",
    "PRS-CS": "SNP=id A1=a1 A2=a2 BETA=beta SE=se",
    "PRS-CS with P": "SNP=id A1=a1 A2=a2 OR=odds_ratio P=p",
    "plain column names": "rsid=id EA=a1 NEA=a2 Beta=beta StdErr=se N=n",
}  # fmt: skip
DIALECTS_WITHOUT_N = ("GWAS Catalog, old", "BOLT", "PGC daner 2014", "FinnGen meta", "Pan-UKB", "PRS-CS")
SPACE_SEPARATED_DIALECTS = ("PLINK 1.9", "REGENIE", "COJO")


def simulate_gwas(rng, frequency=None):
    """Simulate a GWAS with one variant per allele `frequency` (60 random ones by default).

    Standard errors are those of log odds ratios at an effective sample size of `GWAS_SAMPLE_SIZE`, so that
    every dialect can represent them.
    """
    frequency = rng.uniform(0.1, 0.9, 60) if frequency is None else frequency
    se = np.sqrt(4 / (GWAS_SAMPLE_SIZE * 2 * frequency * (1 - frequency)))
    return make_variant_table(len(se)).with_columns(
        f=frequency, se=se, beta=rng.normal(0, 1.5, len(se)) * se, n=GWAS_SAMPLE_SIZE
    )


def _swap_random_alleles(gwas, rng):
    """Swap a1 and a2 in about half of the rows, keeping the original alleles as `alt` and `ref`."""
    is_swapped = pl.Series(rng.random(len(gwas)) < 0.5)
    swapped_fields = {"a1": pl.col("a2"), "a2": pl.col("a1"), "beta": -pl.col("beta"), "f": 1 - pl.col("f")}
    columns = {
        name: pl.when(is_swapped).then(value).otherwise(name) for name, value in swapped_fields.items()
    }
    return gwas.with_columns(ref="a2", alt="a1", **columns)


def _derive_fields(gwas):
    """Add every field that `COLUMNS_BY_DIALECT` refers to."""
    p_values = 2 * norm.sf(abs(gwas["beta"] / gwas["se"]))
    has_vcf_frequency = pl.int_range(pl.len()) % 2 == 1
    return gwas.with_columns(
        z=pl.col("beta") / pl.col("se"),
        p=p_values,
        mlogp=-np.log10(p_values),
        logp=np.log10(p_values),
        odds_ratio=pl.col("beta").exp(),
        negated_beta=-pl.col("beta"),
        other_f=1 - pl.col("f"),
        half_n=GWAS_SAMPLE_SIZE // 2,
        allele_count=2 * GWAS_SAMPLE_SIZE * pl.col("f"),
        variant=pl.concat_str("chrom", "pos", "a2", "a1", separator=":"),
        lower1=pl.col("a1").str.to_lowercase(),
        lower2=pl.col("a2").str.to_lowercase(),
        format_keys=pl.when(has_vcf_frequency).then(pl.lit("ES:SE:AF:SS")).otherwise(pl.lit("ES:SE:SS")),
        format_values=pl.concat_str(
            "beta", "se", pl.when(has_vcf_frequency).then("f"), "n", separator=":", ignore_nulls=True
        ),
    )


def write_dialect(directory, dialect_name, gwas, rng):
    """Write `gwas` with randomly swapped alleles and shuffled rows.

    Return the path, and the options that are required to import the file.
    """
    fields = _derive_fields(_swap_random_alleles(gwas, rng))[rng.permutation(len(gwas))]
    columns = []
    for specification in COLUMNS_BY_DIALECT[dialect_name].split():
        header, field = specification.rsplit("=", 1)
        values = pl.col(field) if field in fields.columns else pl.lit(field)
        columns.append(values.alias(header))
    preamble = "##fileformat=x\n" if "VCF" in dialect_name else ""
    separator = " " if dialect_name.startswith(SPACE_SEPARATED_DIALECTS) else "\t"
    path = directory / f"{dialect_name.replace(' ', '_')}.txt"
    path.write_text(preamble + fields.select(columns).write_csv(separator=separator))
    requires_n = dialect_name.startswith(DIALECTS_WITHOUT_N) or dialect_name == "METAL"
    return path, {"n": GWAS_SAMPLE_SIZE} if requires_n else {}
