"""The handle on a deployed cluster, and the checks and repairs that make the cluster ready for work."""
