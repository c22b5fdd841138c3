"""`select`: filters, deduplicates and splits caches into a view."""
