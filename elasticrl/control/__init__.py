"""Continuous control, off-policy: DrQ-v2, MQL, their replay and their environments."""
