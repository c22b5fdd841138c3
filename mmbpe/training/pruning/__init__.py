"""Shrinks a finished vocabulary to what some stores use."""
