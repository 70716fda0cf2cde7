"""Other people's data layouts and tables."""
