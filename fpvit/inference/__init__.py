"""This package holds models, templates, decisions, galleries and exports.

A print goes through embedder.py, extraction.py, template.py and decisions.py, in that order. Models
are in model_files.py and model.py, galleries begin in gallery.py, and exports in export.py. On a
CPU v2 and v3 need no JAX. Nothing here imports TFDS or Grain, and only checkpoints.py Orbax.
"""
