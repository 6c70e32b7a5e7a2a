"""The policy of the `linear_full` and `full` families."""
