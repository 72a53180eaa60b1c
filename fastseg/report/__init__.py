"""Text tables, figures and the HTML report, derived from a run directory."""
