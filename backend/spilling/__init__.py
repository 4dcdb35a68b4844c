"""Keeps large CPU tensors, such as a video's frames, in scratch files when RAM has no room."""
