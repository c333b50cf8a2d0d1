"""Decodes images into scans, which are grey pixels with a resolution."""
