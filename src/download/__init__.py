"""Recordings for a species list, from xeno-canto and iNaturalist."""
