"""Unit costs on one core, measured by the benchmarks. A pair is (hard calls, dosages), unless noted."""

STORED_BYTES_PER_GENOTYPE = (0.042, 0.165)  # in a full shard
VARIANTS_PER_ROW_GROUP = (380, 100)  # in a full shard; a row group is the smallest unit that can be read
IMPORT_SECONDS = (0.5e-9, 4.2e-9)  # per genotype
SCAN_SECONDS = (0.06e-9, 0.3e-9)  # to read and decode a genotype
DENSE_SCORING_SECONDS = (0.004e-9, 0.011e-9)  # per genotype and model, with many dense models
SPARSE_SCORING_SECONDS = 0.2e-9  # per genotype, for a model that is summed separately
LINEAR_TEST_SECONDS = 0.035e-9  # per genotype and additional trait
LOGISTIC_TEST_SECONDS = 3e-9
SWEEP_SECONDS = 1.3e-9  # per genotype, in one round of penalised regression
SWEEP_COUNT = 55  # the typical number of those rounds
QC_COUNT_SECONDS = 0.03e-9  # to count a genotype, for quality control
KINSHIP_SECONDS = 30e-9  # per pair of samples
LD_PAIR_SECONDS = 2e-9  # per pair of variants in an LD block, and candidate model
JVM_READ_SECONDS = 6e-9  # per stored byte that is read through the JVM
JVM_WRITE_SECONDS = 14e-9  # per stored byte that is written through the JVM
SHUFFLED_BYTE_SECONDS = 20e-9
WRITE_SCORE_SECONDS = (70e-9, 700e-9)  # per score: (Arrow backend, Spark backend)
SCORE_BYTES = (25, 45)  # per stored score: (Arrow backend, Spark backend)
READ_SCORE_SECONDS = 60e-9
EVALUATE_SECONDS = 300e-9  # per score
ASSOCIATION_SECONDS = 4e-7  # per sample, model and trait, with many traits
COMBINE_SECONDS = 1.5e-10  # per sample and pair of models
TEXT_BYTE_SECONDS = 20e-9  # to import a scoring file
GVCF_BYTE_SECONDS = 80e-9  # to parse a compressed gVCF
REFERENCE_IMPUTATION_SECONDS = 3e-9  # to store a reference call that a gVCF implies
VARIANT_READ_SECONDS = 0.5e-6  # to read a variant of the cohort
VARIANT_FILTER_SECONDS = 0.1e-6  # to filter a cohort variant for one more matching split
MATCH_ROW_SECONDS = 1.2e-6  # per row of a weight matrix
MATCH_WEIGHT_SECONDS = 0.08e-6  # additionally, per weight in that row
TERM_BYTES = 40  # per scoring term that is sent to the tasks
WEIGHT_BYTES = 4  # additionally, per weight of that term

# Serial costs on the driver, which more cores do not reduce.
SPARK_STARTUP_SECONDS = 10  # to start Python, the JVM and its workers
LOCAL_STARTUP_SECONDS = 1.3  # to start Python
TASK_SECONDS = 0.002
DELTA_SCAN_SECONDS = 0.07
DELTA_STEP_SECONDS = 5  # for the small reads and the commits of a step
STAGE_SECONDS = 0.15
LOCAL_OVERHEAD_RATIO = 0.05  # the local executor's cost of a stage or a shuffled byte, relative to Spark's
