"""This package runs the paper's whole experiment."""
