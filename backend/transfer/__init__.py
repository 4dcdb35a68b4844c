"""Brings bytes to the compute device just ahead of their use."""
