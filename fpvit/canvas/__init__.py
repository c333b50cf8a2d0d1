"""Defines the canvas and its settings."""
