"""Workers: they hold the samples, and do the work that the method sends them.

    threads.py    the interface, and workers inside this process
    processes.py  worker processes on this machine
    cluster.py    the workers of a Dask cluster
    launcher.py   starts the right kind for a command, and stops it

All kinds give the same bytes. Work is a pure function, which may be sent to another process. What
it makes either comes back, or stays with the worker as the input of later work.
"""
