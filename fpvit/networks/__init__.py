"""Defines the networks and their losses, without any trained weights."""
