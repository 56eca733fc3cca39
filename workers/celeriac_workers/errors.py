"""Errors that both packages raise. Each message names the cause and the remedy."""


class CeleriacError(Exception):
    """The base of every error that Celeriac raises."""


class DefinitionError(CeleriacError, ValueError):
    """A tool, an agent or an app is defined in a way that cannot work."""


class ConfigError(CeleriacError):
    """Redis or Celery is missing, or set up in a way that cannot work."""


class RedisUnavailable(CeleriacError, ConnectionError):
    """Redis did not answer."""


class OpFailed(CeleriacError):
    """A step raised in Redis, or Redis would not take it. Nothing of it was stored."""


class TooLargeForRedis(OpFailed):
    """Redis, or something in front of it, refuses a write of this size."""


class RedisFull(CeleriacError):
    """Redis has reached `maxmemory`, so it takes no new runs."""


class ReplicasBehind(RedisUnavailable):
    """The master has the write, and its replicas have not confirmed it."""
