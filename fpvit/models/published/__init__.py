"""Weights that others trained on photographs, converted to start a run from."""
