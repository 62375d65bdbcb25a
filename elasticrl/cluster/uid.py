"""Identifiers that no seed can make collide."""

import secrets


def create_uid() -> str:
    """A random string."""
    return secrets.token_hex(8)
