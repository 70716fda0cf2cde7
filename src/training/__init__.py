"""The training recipes for audio networks, and the `import`, `pseudo-label` and data overview jobs."""
