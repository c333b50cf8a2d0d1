"""What a model sees of a print, and the settings that decide it."""
