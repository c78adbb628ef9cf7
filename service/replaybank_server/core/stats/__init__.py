"""What `info`, the metrics and the dashboard show. Looking changes nothing."""
