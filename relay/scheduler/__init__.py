"""Which recipient goes where, and when. Start with `dispatcher.py`; `restraints.py` says why mail waits."""
