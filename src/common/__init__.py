"""What every subject shares: types, storage, logging, hardware and plots."""
