"""Whether the installed versions still have the private names that this folder uses."""

import pkgutil
from importlib import metadata

_NAMES = (
    "billiard.common:_should_have_exited",
    "celery:Celery._connection",
    "celery:Task._get_exec_options",
    "celery._state:_task_stack",
    "celery.app.trace:_install_stack_protection",
    "celery.worker.control:_revoke",
    "kombu.transport.redis:Channel._brpop_start",
    "kombu.transport.redis:Channel._connparams",
    "kombu.transport.redis:Channel._queue_bind",
    "kombu.transport.virtual:QoS._delivered",
    "redis.asyncio.connection:AbstractConnection._writer",
    "redis.connection:Connection._connect",
)


def moved_name() -> str | None:
    for name in _NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            package = name.replace(":", ".").partition(".")[0]
            version = metadata.version(package)
            return (
                f"{package} {version} no longer has {name.replace(':', '.')}, which this release of Celeriac "
                f"needs. Upgrade Celeriac, or install '{package}<{version}'."
            )
    return None
