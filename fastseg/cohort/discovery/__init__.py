"""Finds and pairs the files of a cohort."""
