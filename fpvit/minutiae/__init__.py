"""Minutiae: the type, the extractor, file formats and maps."""
