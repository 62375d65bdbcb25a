"""Runs a broker and several peers on this machine, and keeps them running. It imports no torch."""
