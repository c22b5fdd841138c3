"""The release number, where the build can read it without importing anything."""

VERSION = "0.3.0"
