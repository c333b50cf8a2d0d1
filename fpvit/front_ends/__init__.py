"""This package turns what users give into screened prints and canvases."""
