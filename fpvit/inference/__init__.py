"""This package holds models, templates, decisions, galleries and exports. It imports no TFDS, Grain
or Orbax, and on a CPU the model v2 needs no JAX.
"""
