"""`unbroken node`: the same command on every machine, with no scheduler to tell them of each other.

Each node is two processes. Its agent outlives all controllers, and holds the snapshots. The main process finds the
controller through the run directory, hands its address to the agent, and becomes the controller if there is none.
"""
