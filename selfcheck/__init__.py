"""Tests Memory Mode on this machine's own device and disk: `python -m memory_mode.selfcheck`."""
