"""Seeded synthetic fingers and their impressions."""
