"""The coordinator: it runs a plan on an executor, and delivers its blocks in order."""
