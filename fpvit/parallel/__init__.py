"""Device meshes, shardings, and jobs of many hosts."""
