"""Holds the front ends, which turn a scan into a canvas. `canvas.settings` lists their versions."""
