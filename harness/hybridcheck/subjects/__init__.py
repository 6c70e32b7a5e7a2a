"""What is under test, as the commands see it, and the results that it gives."""
