from desk import celery as celery
