"""Writes the tables and figures of a reproduction."""
