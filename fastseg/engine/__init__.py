"""The pipeline from volumes to scores, and the schedulers that run it."""
