"""`--ray`: measuring on an existing Ray cluster. Ray places workers, carries their messages and notices their deaths.

The core enters through `backend.py` (run and tune) or `clients.py` (load), which `commands.py` names.

The parent (`handle.py`) talks to a relay process (`relay.py`), which is Ray's driver. That talks to a node agent
(`agent.py`), which starts ordinary worker processes. So no thread of Ray's runs in a process that reads a clock.
"""
