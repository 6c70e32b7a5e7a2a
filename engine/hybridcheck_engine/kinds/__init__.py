"""One manager per kind of state. The coordinator, the tiers and PD know them only as `StateKind`."""
