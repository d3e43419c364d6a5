"""Principal components of a reference cohort, and projection of a cohort onto them."""
