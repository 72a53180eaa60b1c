"""The Python API: one pair, a cohort and a run."""
