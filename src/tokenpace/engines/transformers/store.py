"""A script that prints one value of torchrun's store, after setting it if a value is given.

It runs in a process of its own so that the parent need not import torch.
"""

import sys
from datetime import timedelta

from torch.distributed import TCPStore

if __name__ == "__main__":
    host, port, seconds, key, value = sys.argv[1:]
    store = TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=float(seconds)))
    if value:
        store.set(key, value)
    print(store.get(key).decode())
