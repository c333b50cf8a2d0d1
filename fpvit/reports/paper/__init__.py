"""Makes the tables, figures and report of a reproduction from its results.json."""
