"""Data structures, solvers and checks that the fitting methods share."""
