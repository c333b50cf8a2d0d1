"""Holds the whole jobs behind the commands, each of which a notebook can call."""
