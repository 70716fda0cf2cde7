"""Identify birds in field recordings. docs/python.md lists the public names."""
