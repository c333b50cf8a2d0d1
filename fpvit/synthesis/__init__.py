"""Generates synthetic fingers and their impressions from a seed."""
