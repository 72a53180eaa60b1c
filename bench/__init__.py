"""Benchmarks: `pytest bench`, each script as `python -m bench.NAME`, then `bench.publish`."""
