"""Moving bytes between peers, with a bound on every wait. Knows nothing of groups."""
