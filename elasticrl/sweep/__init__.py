"""Searches for good settings with Optuna. Each trial is one ordinary peer."""
