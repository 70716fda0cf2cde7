"""Code that the whole package shares: data types, species, settings, metrics, storage, logging, hardware and plots."""
