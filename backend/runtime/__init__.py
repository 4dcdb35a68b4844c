"""Holds a module under a policy, and accounts for it."""
