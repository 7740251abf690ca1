"""A pipeline compiled for running: a tree of nodes and streams.

A ``Node`` has positions, so any worker can compute any of its rows. A ``Stream`` is read in
order by the coordinator. A ``Stage`` turns one block into another, and can follow either.
"""
