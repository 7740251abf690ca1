"""``DataLoader``: the interface of torch on our workers. Importing it loads torch."""
