"""Variant matching of models to a cohort, and summation of their terms over its genotypes."""
