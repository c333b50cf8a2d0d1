"""Stores prints in shards, divides them for training, and reads and augments batches."""
