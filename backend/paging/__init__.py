"""Lets large activations wait in RAM, for a call that does not fit on its device otherwise."""
