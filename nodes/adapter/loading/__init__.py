"""Builds ComfyUI models without reading their weights."""
