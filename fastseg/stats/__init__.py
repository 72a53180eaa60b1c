"""Summaries, comparisons and rankings of a run."""
