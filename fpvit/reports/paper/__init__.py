"""The tables, figures and report of a reproduction, all from its results.json."""
