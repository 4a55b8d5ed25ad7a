"""Clients for AWS services, which turn API responses into plain data."""
