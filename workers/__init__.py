"""Runs opaque callables somewhere else, and brings large results back without copying them.

``executors``  the interface, and the inline and thread executors
``processes``  the process executor; ``child`` is the other side of it
``link``       objects over a ``channel``, with their large buffers in ``slots``
``shipping``   hands the job to workers that are not forked
``status``     what a worker was doing when it died or stalled
``streaming``  copies large rows past the cache
``system``     every platform call
"""
