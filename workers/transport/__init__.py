"""How tasks and results cross between processes: sockets and shared memory."""
