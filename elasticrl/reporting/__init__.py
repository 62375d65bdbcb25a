"""Where statistics go: files, the terminal and experiment trackers."""
