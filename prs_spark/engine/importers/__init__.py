"""Importers that convert genotypes, scoring files and summary statistics to datasets."""
