"""A small diffusion transformer under every mode: `python -m memory_mode.demo`."""
