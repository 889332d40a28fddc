"""What agents use. The package's `__init__` lists the public names."""
