"""Readers and writers for dataset layouts, competition tables and annotation files."""
