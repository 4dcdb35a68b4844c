"""Joins the engine to the way ComfyUI loads, clones, patches and evicts models."""
