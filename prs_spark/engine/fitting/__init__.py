"""Alignment of a fit's inputs, execution of its method, and storage of the weights."""
