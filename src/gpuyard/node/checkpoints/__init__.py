"""Gets a job's checkpoints off the node while it runs, and back onto it before it starts."""
