"""Combination of many models into one, based on their scores in a tuning cohort."""
