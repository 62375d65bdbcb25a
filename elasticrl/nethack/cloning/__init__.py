"""Learning from recorded games, alone or beside reinforcement learning."""
