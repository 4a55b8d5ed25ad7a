"""Clients of AWS's services, which turn their answers into plain data."""
