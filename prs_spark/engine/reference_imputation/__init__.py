"""Imputation of the reference calls that a sequenced cohort's files imply but do not list."""
