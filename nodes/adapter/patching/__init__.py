"""Puts a ComfyUI model patcher under the engine, with its LoRAs and its clones."""
