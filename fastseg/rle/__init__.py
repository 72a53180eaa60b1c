"""Run-length encoded masks within boxes."""
