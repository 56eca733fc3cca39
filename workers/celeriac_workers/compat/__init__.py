"""Every private name of Celery, kombu, billiard and redis-py that we use. `check.py` lists them."""
