"""The run directory: its schema, journal and tables."""
