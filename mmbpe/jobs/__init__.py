"""The engine under `ingest` and `encode`: one journal and one run loop."""
