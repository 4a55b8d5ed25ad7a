"""Preflight: the checks of an AWS account that run before a deploy."""
