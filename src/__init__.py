"""Identify birds in field recordings. docs/reference.md lists the public names."""
