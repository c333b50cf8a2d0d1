"""JAX imports this module when it finds itself in Colab."""
