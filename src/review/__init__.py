"""Checking a scan by ear: the page, verdicts and what follows from them."""
