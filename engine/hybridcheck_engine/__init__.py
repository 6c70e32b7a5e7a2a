"""The optimized cache: pools, a page tree, tiers, PD, a scheduler and paged models."""
