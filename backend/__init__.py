"""The engine and its faces. Knows nothing of ComfyUI."""
