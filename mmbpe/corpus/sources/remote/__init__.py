"""Inputs that lie on a server: one module for each service, and what they all share."""
