"""Runs opaque callables somewhere else, and brings large results back without copying them.

``executors``    the interface, and the inline and thread executors; ``cluster`` is Ray's
``processes``    the process executor; ``handle`` is one process, and ``child`` its other side
``link``         objects over a ``channel``, with their large buffers in ``slots``
``pagelocks``    slots that a GPU copies from
``arena``        shared memory that only grows, which ranks find by ``rendezvous``
``shipping``     hands the job to workers that are not forked
``inheritance``  thread pools and file positions after a fork; ``loading`` picks its moment
``status``       what a worker was doing when it died or stalled
``spans``        marks of where the time goes, for a profiler
``interrupts``   Ctrl-C; ``exits`` closes executors at exit and in forks
``system``       every platform call; ``memory`` says how much is left
"""
