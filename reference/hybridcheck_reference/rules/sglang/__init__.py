"""The policy of the families that follow SGLang. In `mla` a window is 0 pages long."""
