"""Writes a model as a graph that runs without fpvit."""
