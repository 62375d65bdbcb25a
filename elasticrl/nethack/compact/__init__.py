"""Compact observations and action masks, from what a player has seen."""
