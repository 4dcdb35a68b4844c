"""Reports on ComfyUI prompts, and forecasts them."""
