"""Workers on the nodes of an existing Ray cluster. Ray places them, carries their messages and notices their deaths.

The parent (`handle.py`) talks to a relay process (`relay.py`), which alone imports Ray. That talks to an actor on a
node (`keeper.py`), which keeps ordinary worker processes. So no thread of Ray's runs in a process that reads a clock.
"""
