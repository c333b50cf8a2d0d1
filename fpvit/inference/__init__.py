"""Uses a trained model. Imports no training library."""
