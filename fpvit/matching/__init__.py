"""Computes match scores on the devices, from embeddings and with the local minutiae matcher."""
