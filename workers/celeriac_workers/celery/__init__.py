"""Jobs as Celery tasks: the chord and its backend, messages, and our pool."""
