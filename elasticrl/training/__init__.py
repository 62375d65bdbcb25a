"""One peer: its loop, actor, replicated state and checkpoints."""
