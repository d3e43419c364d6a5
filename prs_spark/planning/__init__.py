"""Partitioning of work into tasks, as pure functions of the input sizes and the cluster."""
