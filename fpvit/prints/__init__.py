"""This package defines scans, minutiae and canvases, and reads the files that hold them."""
