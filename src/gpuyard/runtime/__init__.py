"""The code that runs in a job's own Python, and the variables that a training script is given."""
