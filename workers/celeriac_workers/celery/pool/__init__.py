"""Our Celery pool: it fetches and claims in batches, and runs coroutines without threads."""
