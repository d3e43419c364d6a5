"""Blocked LD from a panel's genotypes."""
