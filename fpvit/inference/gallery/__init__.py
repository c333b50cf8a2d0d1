"""Enrolled prints in one SQLite file, and one-to-many search."""
