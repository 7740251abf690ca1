"""Imported only by the fork server, with all that a loader's worker needs.

The server also makes the user's own processes. Each would have seeded these generators as it
imported them, and must not start with a copy of the server's.
"""

import os

import numpy.random
import torch

import mploader.workers.transport.job_pickle  # noqa: F401

_SERVER = os.getpid()


def _reseed() -> None:
    if os.getppid() == _SERVER:  # their own forks inherit, as usual
        numpy.random.seed()
        torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
