"""Hooks for the connectors that run by their names alone. Each module has `before_start(connector)`."""
