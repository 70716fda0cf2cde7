"""Adapting a model to the user's own sites, and searching a scan, from embeddings. Neither needs torch."""
