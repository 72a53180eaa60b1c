"""Scores a cohort and assembles its tables."""
