"""A training run's report: its `plots`, and the HTML `page` that shows them with the main metrics."""
