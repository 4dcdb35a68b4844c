"""Decides who gets how much memory and who leaves, and records why."""
