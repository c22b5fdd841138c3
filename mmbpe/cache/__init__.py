"""Token caches: building them, reading them, and feeding a training loop from them."""
