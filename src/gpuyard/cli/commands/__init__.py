"""One module for each command: its arguments, a call to its workflow, and its output.

A command imports its workflow inside its function, so that `gpuyard --help` and the offline commands never load boto3.
"""
