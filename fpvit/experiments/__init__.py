"""Whole jobs, from files to a report."""
