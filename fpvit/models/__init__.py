"""Stores, names and loads trained models."""
