"""Defines minutiae, and reads and writes their file formats."""
