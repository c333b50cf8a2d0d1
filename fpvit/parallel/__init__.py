"""Lays arrays out on the devices, and coordinates jobs that run on many hosts."""
