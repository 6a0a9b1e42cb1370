"""Where a buffer's bytes live.

`protocol.py` says what a storage does. `host.py`, `compressed.py` and `device.py` each do it.
"""
