"""Runs the paper's whole experiment."""
