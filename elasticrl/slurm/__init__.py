"""SLURM from both sides: submitting peers, and getting a job that had to leave requeued."""
