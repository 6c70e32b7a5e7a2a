"""The policy of the `deepseek_v4` and `mla` families. In `mla` a window is 0 pages long."""
