"""Seeded simulation of genotypes with LD and several ancestries."""
