"""Regression, association tests, accuracy metrics and PCA, on NumPy arrays."""
