"""From an image file to a print: grey, at 500 ppi, with its foreground and ridge field."""
