"""This package generates synthetic fingers and their prints."""
