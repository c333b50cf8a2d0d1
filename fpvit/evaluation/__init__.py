"""Scores and labels in, error rates out."""
