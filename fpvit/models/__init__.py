"""Networks, training heads and model bundles."""
