"""Charts, and pictures of cases."""
