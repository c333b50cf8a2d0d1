"""Runs whole jobs, from the user's files to a model or a report."""
