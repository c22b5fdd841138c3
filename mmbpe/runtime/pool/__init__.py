"""The one map that every job runs on, and the worker processes of this machine."""
