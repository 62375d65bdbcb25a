"""The parts of `bench_rivals.py` and `bench_scaling.py`."""
