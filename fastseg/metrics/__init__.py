"""What is measured: tallies, and the metrics that are functions of them."""
