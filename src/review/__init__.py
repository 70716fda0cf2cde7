"""Review of a scan by ear: the listening page, verdicts, calibrated thresholds and exported clips."""
