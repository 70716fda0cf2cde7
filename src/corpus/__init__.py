"""Training audio, prepared for the datasets in `data`: decoded, cached, given targets and split into folds."""
