"""This package trains networks and whole models."""
