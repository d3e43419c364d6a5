"""Readers and writers of user files. No module in this package requires Spark."""
