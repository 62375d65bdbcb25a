"""Losses as pure functions, and what each algorithm learns from."""
