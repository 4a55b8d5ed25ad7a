"""The handle on a deployed cluster, and what it needs to get the cluster ready for work."""
