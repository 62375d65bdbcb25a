"""Who is in a group. `rules` decides, with no I/O; the other modules observe and obey."""
