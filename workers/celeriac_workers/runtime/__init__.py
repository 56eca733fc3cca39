"""All that touches Celery's and kombu's internals."""
