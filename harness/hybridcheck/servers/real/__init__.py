"""`--model real` on an outside engine: its own server, layers and kernels, on a tiny checkpoint of the reference's."""
