"""What lies below a server that runs as it is, with its own processes, threads and sockets."""
