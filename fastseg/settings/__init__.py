"""Everything that can change a score, from options and protocols."""
