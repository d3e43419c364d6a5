"""Quality control of a cohort."""
