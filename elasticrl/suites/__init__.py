"""Suites of environments from other packages, each behind an extra."""
