"""Layers tuned for CPUs. Each computes what a plain one in `models` does."""
