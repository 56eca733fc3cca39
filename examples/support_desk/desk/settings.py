import os

SECRET_KEY = os.urandom(32).hex()  # The example keeps no sessions.
INSTALLED_APPS = ["desk"]
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ.get("DESK_DB", "desk.sqlite3")}
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
CELERY_BROKER_URL = os.environ.get("DESK_BROKER", "redis://localhost:6379/0")
CELERY_IMPORTS = ["desk.agents"]
