"""Where a peer writes its rows: files, the terminal and experiment trackers."""
