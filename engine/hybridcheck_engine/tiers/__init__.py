"""The host tier and the storage tier behind it: one mechanism, and a policy for each upstream."""
