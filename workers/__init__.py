"""Runs opaque callables somewhere else, and brings large results back without copying them.

``executors``  run tasks inline, on threads, in processes or on a Ray cluster
``transport``  moves jobs, tasks and results between processes, large buffers in shared memory
``platform``   forks, signals, exits, and what the machine allows; ``system`` has the system calls
``status``     what a worker was doing when it died or stalled; ``errors`` puts that into words
``enclosing``  the loader's pass that a worker is in
``pagelocks``  slots that a GPU copies from
``spans``      marks of where the time goes, for a profiler
``terminal``   makes text safe to print
"""
