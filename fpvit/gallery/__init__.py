"""Stores enrolled prints in one file, and searches them."""
