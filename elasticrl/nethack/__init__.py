"""NetHack: environments, models and recorded games."""
