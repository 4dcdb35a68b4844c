"""The public entry points: thin faces over the one engine."""
