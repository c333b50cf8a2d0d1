"""This package scores prints. `Matcher` in matcher.py is its main type."""
