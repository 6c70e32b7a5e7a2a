"""What targets share. A new one is then its start-up, its hooks and its audit."""
