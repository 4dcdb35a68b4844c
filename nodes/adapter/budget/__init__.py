"""Keeps every model of a prompt inside one Memory Budget."""
