"""A tool: a function, its parameters and its options."""

import hashlib
import inspect
import operator
from collections.abc import Callable
from typing import Any, Self

import msgspec

from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Limit, Member
from celeriac_workers.errors import DefinitionError
from celeriac_workers.tools.options import Options, Queue, check_options
from celeriac_workers.tools.schema import FunctionParameters, Parameters, describe, unwrap_partial

Arguments = dict[str, Any]
_ALL_ARGUMENTS = ("arguments", "args", "a", "kwargs", "kw", "params", "_")


class Rules(msgspec.Struct, omit_defaults=True):
    """What Redis is to enforce for each call of a tool."""

    member: Member
    """Its queue is as the user named it."""
    with_turns: bool = False
    """It goes to the turn queue instead."""
    per: str | None = None
    """The key of `context=` that tells one limit from another."""
    has_key: bool = False


class Tool:
    delegates = False

    def __init__(self, function: Callable[..., Any], options: Options, parameters: Parameters) -> None:
        self.function, self.options, self.parameters = function, options, parameters
        self.name = options.name
        self.is_async = inspect.iscoroutinefunction(function)
        self.definition: dict[str, Any] = {"name": self.name, "input_schema": parameters.schema}
        """As the Messages API takes it."""
        if options.description:
            self.definition["description"] = options.description
        approval = options.approval
        self.needs_approval = self._reader("approval", approval) if callable(approval) else lambda _: approval
        self._key = self._reader("key", options.key) if options.key else None

    @classmethod
    def from_function(cls, function: Any, given: dict[str, Any]) -> Self:
        if not callable(function) or inspect.isclass(function):
            raise DefinitionError(
                f"{function!r} cannot be a tool. Pass a function, a Celery task or a @beta_tool; "
                "options are keywords, as in @app.tool(name='search')."
            )
        inner = unwrap_partial(function)[0]
        options = check_options(
            {"name": getattr(inner, "__name__", None), "description": describe(inner)} | given
        )
        if inspect.isasyncgenfunction(function):
            raise DefinitionError(f"Tool '{options.name}' is an async generator. Return a list instead.")
        return cls(function, options, FunctionParameters(function, options.name))

    @classmethod
    def from_beta_tool(cls, beta_tool: Any, given: dict[str, Any]) -> "Tool":
        tool = cls.from_function(beta_tool.func, {"name": beta_tool.name} | given)
        # Cache markers are placed by the request, which may hold only four.
        theirs = {k: v for k, v in beta_tool.to_dict().items() if k not in ("name", "cache_control")}
        tool.definition = tool.definition | theirs | {k: given[k] for k in given.keys() & {"description"}}
        return tool

    def invoke(self, claim: Claim[Any], arguments: Arguments) -> Any:
        return self.function(**arguments)

    def rules(self) -> Rules:
        options = self.options
        rate, period = options.rate or (None, None)
        member = Member(
            name=self.name,
            queue=options.queue if isinstance(options.queue, str) else "",
            safe=options.read_only or options.idempotent,
            read_only=options.read_only,
            needs_approval=bool(options.approval),
            wants_context=bool(self.parameters.context) and not self.delegates,
            delegates=self.delegates,
            ask_if_lost=options.on_lost == "ask",
            timeout=options.timeout,
            retries=options.retries,
            limits=(Limit(self.name, options.concurrency, rate, period),)
            if options.concurrency or rate
            else (),
        )
        return Rules(member, options.queue is Queue.TURNS, options.per, bool(options.key))

    def key_for(self, arguments: bytes) -> str | None:
        key = self._key(self.parameters.validate(arguments)) if self._key else None
        return None if key is None else digest(key)

    def _reader(self, option: str, source: str | Callable[..., object]) -> Callable[[Arguments], object]:
        """`source` names an argument, takes some of them by name, or takes them all as one dict."""
        known = list(self.parameters.schema.get("properties", ()))
        if isinstance(source, str):
            if source in known:
                return operator.itemgetter(source)
        elif not inspect.iscoroutinefunction(source):
            taken = inspect.signature(source).parameters.values()
            named = [p.name for p in taken if p.name in known]
            unfilled = [p for p in taken if p.name not in known and p.default is p.empty]
            if [p.kind for p in unfilled] == [inspect.Parameter.VAR_KEYWORD]:
                return lambda arguments: source(**arguments)
            if not unfilled:
                return lambda arguments: source(**{name: arguments.get(name) for name in named})
            # By its name only: a misspelt argument that got the dict instead could open a gate.
            if len(taken) == 1 and unfilled[0].name in _ALL_ARGUMENTS:
                return source
        raise DefinitionError(
            f"Tool '{self.name}': {option}={source!r} does not fit its parameters ({', '.join(known)}). "
            "Use a plain function that takes some of them by name, or all of them as the dict `arguments`."
        )


def key_limit(key: str) -> Limit:
    return Limit(f"key/{key}", concurrency=1, is_key=True)


def digest(value: object) -> str:
    """A name for a key or a tenant that is safe in Redis keys and gives nothing away."""
    secret = getattr(value, "get_secret_value", None)
    text = str(secret() if secret else value)
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:32]
