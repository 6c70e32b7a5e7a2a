"""The policy of the `deepseek_v4` family."""
