"""Adapt a model to the user's own sites, and search a scan. Both work on embeddings, and neither needs torch."""
