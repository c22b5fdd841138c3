"""The same map on a Ray cluster."""
