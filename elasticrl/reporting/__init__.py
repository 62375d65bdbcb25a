"""Rows of metrics: `sinks` writes them; the rest reads them into histories, plots and tables."""
