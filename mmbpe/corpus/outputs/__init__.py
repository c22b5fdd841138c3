"""Where exports and tokenizers are written: a local path, or an address on a service."""
