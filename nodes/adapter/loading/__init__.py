"""Builds ComfyUI models without reading their weights, for a budget or an on-demand loader."""
