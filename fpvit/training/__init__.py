"""Trains a network, and keeps the checkpoints and logs of the run."""
