"""One run on storage: which experiment it is, its checkpoints, and who may use its folder."""
