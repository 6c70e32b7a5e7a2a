"""What differs between two source trees, read without running either."""
