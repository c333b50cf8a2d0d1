"""Draws figures, and writes tables and HTML reports."""
