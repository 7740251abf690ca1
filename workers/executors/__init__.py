"""The ways to run tasks: inline, on threads, in processes or on a Ray cluster."""
