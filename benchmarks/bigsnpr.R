# Runs bigsnpr's methods, with their defaults, on a study folder written by coalescent.py.
# Usage: Rscript bigsnpr.R FOLDER CORES METHOD...
# Writes each method's tuned weights to bigsnpr.tsv, and prints the seconds that it took.
suppressMessages(library(bigsnpr))
given <- commandArgs(trailingOnly = TRUE)
setwd(given[1])
cores <- as.integer(given[2])
wanted <- given[-(1:2)]
options(bigstatsr.check.parallel.blas = FALSE, default.nproc.blas = NULL)
set.seed(1)

timed <- function(name, work) {
  took <- system.time(result <- work)[["elapsed"]]
  cat("seconds", name, took, "\n")
  result
}
attach_bed <- function(name) snp_attach(snp_readBed(paste0(name, ".bed"), tempfile()))

panel <- attach_bed("panel")
tune <- attach_bed("tune")
if (!file.exists("band.rds")) {
  band <- timed("ld", snp_cor(panel$genotypes, infos.pos = panel$map$genetic.dist, size = 3 / 1000, ncores = cores))
  saveRDS(list(scores = Matrix::colSums(band^2), matrix = as_SFBM(band, file.path(getwd(), "band"), compact = TRUE)), "band.rds")
  rm(band)
}
band <- readRDS("band.rds")

table <- read.delim("gwas.tsv")
effect <- if (is.null(table$odds_ratio)) table$beta else log(table$odds_ratio)
gwas <- data.frame(beta = effect, beta_se = table$standard_error, n_eff = table$n)
y <- read.delim("pheno.tsv")$y
chi2 <- (gwas$beta / gwas$beta_se)^2
h2 <- max(snp_ldsc(band$scores, length(chi2), chi2, gwas$n_eff, blocks = NULL)[["h2"]], 0.001)

best_column <- function(grid) {
  grid[is.na(grid)] <- 0
  grid[, which.max(suppressWarnings(cor(big_prodMat(tune$genotypes, grid), y)))]
}
weights <- list()

if ("ridge" %in% wanted) {
  weights$ridge <- timed("ridge", snp_ldpred2_inf(band$matrix, gwas, h2))
}
if ("lassosum" %in% wanted) {
  weights$lassosum <- timed("lassosum", best_column(snp_lassosum2(band$matrix, gwas, ncores = cores)))
}
if ("ldpred2-grid" %in% wanted) {
  points <- expand.grid(p = signif(seq_log(1e-5, 1, 21), 2), h2 = h2 * c(0.3, 0.7, 1, 1.4), sparse = c(FALSE, TRUE))
  weights$`ldpred2-grid` <- timed("ldpred2-grid", best_column(snp_ldpred2_grid(band$matrix, gwas, points, ncores = cores)))
}
if ("ldpred2-auto" %in% wanted) {
  chains <- timed("ldpred2-auto", snp_ldpred2_auto(
    band$matrix, gwas, h2, seq_log(1e-4, 0.2, 30), allow_jump_sign = FALSE, shrink_corr = 0.95, ncores = cores
  ))
  spans <- vapply(chains, function(chain) diff(range(chain$corr_est)), 0)
  sound <- which(spans > 0.95 * quantile(spans, 0.95, na.rm = TRUE))
  weights$`ldpred2-auto` <- rowMeans(vapply(chains[sound], function(chain) chain$beta_est, chi2))
}
if ("sct" %in% wanted) {
  strength <- -pchisq(chi2, 1, lower.tail = FALSE, log.p = TRUE) / log(10)
  scores <- timed("sct-scores", {
    kept <- snp_grid_clumping(panel$genotypes, panel$map$chromosome, panel$map$physical.pos, lpS = strength, ncores = cores)
    snp_grid_PRS(tune$genotypes, kept, gwas$beta, strength, backingfile = tempfile(), ncores = cores)
  })
  stacked <- timed("sct-stacking", snp_grid_stacking(scores, y, ncores = cores))
  weights$sct <- stacked$beta.G
  thresholds <- attr(scores, "grid.lpS.thr")
  best <- which.max(suppressWarnings(cor(scores[], y))) - 1
  inside <- seq_along(chi2) %in% kept[[1]][[best %/% length(thresholds) + 1]]
  weights$maxct <- gwas$beta * inside * (strength > thresholds[best %% length(thresholds) + 1])
}
write.table(as.data.frame(weights, check.names = FALSE), "bigsnpr.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
