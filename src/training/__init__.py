"""What recipes add to the one training loop."""
