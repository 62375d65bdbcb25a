"""hihack's models, under its state-dict names."""
