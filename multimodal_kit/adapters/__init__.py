"""One adapter for each outside service. Each is imported on first use."""
