"""Formats reports for people to read."""
