"""What happened to the memory and why, and freeing it on request."""
