"""Many cases: pairing, labels, protocols and the run directory."""
