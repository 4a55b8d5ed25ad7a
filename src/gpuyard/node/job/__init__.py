"""Runs the pool's job on this node, and takes part in leading it."""
