"""The environment pool."""
