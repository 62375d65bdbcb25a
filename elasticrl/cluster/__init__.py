"""The elastic group."""
