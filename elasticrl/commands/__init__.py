"""What `doctor` and `fork` do."""
