"""Converts weights that others trained on photographs, so that a run can start from them."""
