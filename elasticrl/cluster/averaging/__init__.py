"""Keeping replicas equal. `rounds` decides, with no I/O; the other modules observe and obey."""
