"""Reproduces the paper with one command: its data, runs, measurements and results."""
