"""Live servers, over HTTP. Each has its own model, so it is held to its cold runs, a golden or another server."""
