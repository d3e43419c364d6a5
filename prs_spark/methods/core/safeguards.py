"""The constants that make a fit robust to a mismatch between the GWAS and its LD panel.

`benchmarks/robustness.py` evaluates them on real and simulated LD. Run it after changing one.
"""

from prs_spark.kernels.ld_outliers import OutlierThresholds

# Per-variant filters.
MIN_MATCHED_FRACTION = 0.2  # of the GWAS or of the panel, whichever is smaller
MIN_PASSING_FRACTION = 0.5  # of the matched variants
MIN_INFO = 0.6
MIN_N_FRACTION = 0.5  # of the 90th percentile
MAX_FREQUENCY_DIFFERENCE = 0.1
FREQUENCY_SIGMAS = 4
MAX_SD_RATIO = 1.4
SD_ERROR_SCALE = 1.5  # divided by the square root of the panel's minor allele count

# Detection of LD outliers: variants whose z is inconsistent with their neighbours in LD.
R2_UNCERTAINTY = 0.01  # the error allowed in any r² of a panel
R2_UNCERTAINTY_ALLELES = 1  # divided by the minor allele count, and added to R2_UNCERTAINTY
LENIENT_OUTLIER_THRESHOLDS = OutlierThresholds(
    max_neighbours=16, min_correlation=0.25, ridge=0.05, max_deviation_sds=4.0, tie_ratio=0.9
)
# These also exclude a few true signals, so they apply only to a GWAS in which sign flips were detected.
STRICT_OUTLIER_THRESHOLDS = LENIENT_OUTLIER_THRESHOLDS._replace(
    max_deviation_sds=3.5, sign_flip_log_odds=3.0, sign_test_ridge=1.0, variance_inflation_per_chi2=0.02
)
# The sign of a z is certain if its residual variance, given its neighbours, is below this.
MAX_PROXY_RESIDUAL_VARIANCE = 0.15
STRICT_MIN_FLIPPED_FRACTION = 0.001  # the fraction of variants with a certain sign flip
STRICT_MIN_FLIPPED_COUNT = 5  # and their count, since a single error says nothing about the other rows

# Corrections for sampling noise in the correlations of a panel of n samples.
MIN_SHRINKAGE = 0.002
SHRINKAGE_SAMPLES = 10  # divided by n
MAX_SHRINKAGE = 0.5
# Divided by a variant's minor allele count: its shrinkage, where that exceeds the common one. This exceeds
# R2_UNCERTAINTY_ALLELES, so that solvers downweight an inconsistency that the outlier check accepts.
RARE_SHRINKAGE_ALLELES = 2
NOISE_R2_SAMPLES = 20  # divided by n: an r² that sampling noise rarely reaches
NOISE_R2_RANGE = (0.005, 0.5)
MIN_TAPER_DISTANCE = 30  # the distance over which LD is tapered, in local LD decay distances
SAMPLES_PER_TAPER_UNIT = 25  # this many samples add one unit to that distance
# This times the local genetic variance, divided by n, is added to a marginal effect's variance.
LD_NOISE_VARIANCE_FACTOR = 2

# Retrying a block that diverges.
MAX_EFFECT_GROWTH = 2  # the sum of squared effects divided by that of the marginal effects
RETRY_SHRINKAGES = (0.05, 0.1, 0.2, 0.4, 0.7, 1.0)  # at 1 the LD matrix is the identity, and cannot diverge

# Convergence.
MAX_CHAIN_DEVIATION = 0.3  # from the chains' median, in the log of the score's variance
MIN_CHAIN_AGREEMENT = 0.9  # the median correlation of a chain's score with that of all chains
# The sum of squared effects divided by their score's variance, which is about 1 or less in a valid fit.
MAX_CANCELLATION_RATIO = 3

# Thresholds for the `problems` of a summary.
MAX_PANEL_FST = 0.025
MAX_MAF_FOR_FST = 0.2  # the SD of a commoner variant says little about its frequency
MIN_VARIANTS_FOR_PANEL_CHECK = 20  # required to report a mismatched panel
MAX_MISMATCH_RESIDUAL_VARIANCE = 0.3  # only variants with less residual variance enter the mismatch statistic
MAX_VARIANT_MISMATCH = 9  # caps a variant's squared residual, so that a few errors do not dominate
MIN_VARIANTS_FOR_MISMATCH = 200  # the mean of fewer variants can exceed the limit by sampling noise
MAX_MEAN_MISMATCH = 0.65
MAX_LD_OUTLIER_FRACTION = 0.1  # of the variants
MAX_SIGNAL_P_VALUE = 0.001
MAX_H2 = 0.95
H2_SIGMAS = 3
# An LD score regression intercept that polygenicity does not explain.
MIN_INTERCEPT_EXCESS = 0.1  # over 1, after subtracting H2_SIGMAS standard errors
MIN_ATTENUATION_RATIO = 0.15  # (intercept - 1) / (mean chi² - 1)
MAX_INTERCEPT_H2 = 0.25  # the h2 that would raise mean chi² as much as the intercept does
MAX_ATTENUATION_RATIO = 0.5  # errors in LD scores give up to 0.3
UNTAGGED_CHI2_PER_SAMPLE = 1e-5  # from causal variants outside the panel: h2 = 0.6 over 60,000 segments
# Pooling several GWAS.
MIN_EFFECT_CORRELATION = 0.4  # for its upper confidence bound
MAX_POOLED_Z = 6
MAX_TUNING_R2_TO_H2_RATIO = 2  # R² in the tuning cohort divided by h2
