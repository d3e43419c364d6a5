"""Traits, covariates and labels."""
