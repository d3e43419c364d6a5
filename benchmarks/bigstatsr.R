# Runs bigstatsr's penalised regression on a study folder written by penalised.py.
# Usage: Rscript bigstatsr.R FOLDER CORES ALPHA...
# Writes the weights to bigstatsr.tsv, and prints the seconds that the fit took.
suppressMessages(library(bigsnpr))
given <- commandArgs(trailingOnly = TRUE)
setwd(given[1])
options(bigstatsr.check.parallel.blas = FALSE, default.nproc.blas = NULL)
set.seed(1)
backing <- file.path(getwd(), "backing")
unlink(paste0(backing, c(".bk", ".rds")))
genotypes <- snp_attach(snp_readBed("train.bed", backing))$genotypes
y <- read.delim("train.tsv")$y
regress <- if (length(unique(y)) == 2) big_spLogReg else big_spLinReg
took <- system.time(
  fit <- regress(genotypes, y, alphas = as.numeric(given[-(1:2)]), ncores = as.integer(given[2]), warn = FALSE)
)
cat("seconds bigstatsr", took[["elapsed"]], "\n")
weights <- numeric(ncol(genotypes))
weights[attr(fit, "ind.col")] <- summary(fit, best.only = TRUE)$beta[[1]]
write.table(data.frame(weight = weights), "bigstatsr.tsv", quote = FALSE, row.names = FALSE)
unlink(paste0(backing, c(".bk", ".rds")))
