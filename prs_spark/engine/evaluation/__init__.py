"""Evaluation of scores against traits."""
