"""Saves a job's checkpoints from the node while the job runs, and restores them before it starts."""
