"""`history=`: SQL as the record, and Redis as the working set. Only `settings.py` is imported without it."""
