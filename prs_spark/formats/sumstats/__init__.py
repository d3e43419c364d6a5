"""Reading GWAS summary statistics in all supported dialects."""
