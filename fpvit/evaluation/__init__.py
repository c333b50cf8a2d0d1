"""Turns scores and labels into error rates."""
