"""Variant normalisation, integer keys, and matching of one variant list to another."""
