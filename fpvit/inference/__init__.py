"""Takes prints to templates, and templates to scores."""
