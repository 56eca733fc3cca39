"""A tool: a function, its parameters and its options."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import msgspec
from pydantic_core import to_json

from celeriac_workers.engine.claims import Claim
from celeriac_workers.engine.schema import Limit, Member
from celeriac_workers.errors import DefinitionError
from celeriac_workers.text import digest
from celeriac_workers.tools.context import Context
from celeriac_workers.tools.docstrings import describe
from celeriac_workers.tools.options import Options, Queue, check_options, client_side_name
from celeriac_workers.tools.schema import FunctionParameters, InvalidArguments, Parameters, unwrap_partial

Arguments = dict[str, Any]
_ALL_ARGUMENTS = ("arguments", "args", "a", "kwargs", "kw", "params", "_")

_CLIENT_SIDE_ARGUMENTS = ("command", "path", "action")


class Rules(msgspec.Struct, omit_defaults=True):
    """What Redis is to enforce for each call of a tool."""

    member: Member
    """Its queue is as the user named it."""
    with_turns: bool = False
    """It goes to the turn queue instead."""
    per: str | None = None
    """The key of `context=` that tells one limit from another."""
    has_key: bool = False
    direct: bool = True
    from_code: bool = False
    """Who may call it: Claude, and Claude's programs in the API's code execution tool."""


class Tool:
    delegates = False
    stands_for: "Tool | None" = None
    """In a replay: the tool that Claude is told of."""

    def __init__(self, function: Callable[..., Any], options: Options, parameters: Parameters) -> None:
        self.function, self.options, self.parameters = function, options, parameters
        self.name = options.name
        self.is_async = inspect.iscoroutinefunction(function)
        self.definition = self._define()
        """As the Messages API takes it."""
        self.shape = digest(self.definition.get("input_schema"))[:6]
        approval = options.approval
        self.needs_approval = (
            self._reader("approval", approval) if callable(approval) else lambda *_: approval
        )
        self._key = self._reader("key", options.key) if options.key else None

    def _define(self) -> dict[str, Any]:
        options, examples = self.options, []
        for example in map(to_json, options.input_examples):
            try:
                self.parameters.validate(example)
            except InvalidArguments as error:
                raise DefinitionError(
                    f"Tool '{self.name}': one of its input_examples does not fit ({error})."
                ) from None
            examples.append(msgspec.json.decode(example))
        fields = options.model_dump(
            include={"name", "type", "description", "strict", "defer_loading", "allowed_callers"}
        )
        fields |= {
            "input_schema": None if options.type else self.parameters.schema,
            "input_examples": examples,
        }
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_function(cls, function: Any, given: dict[str, Any]) -> Self:
        if not callable(function) or inspect.isclass(function):
            raise DefinitionError(
                f"{function!r} cannot be a tool. Pass a function, a Celery task or a @beta_tool; "
                "options are keywords, as in @app.tool(name='search')."
            )
        inner = unwrap_partial(function)[0]
        options = check_options(defaults_for(inner, given) | given)
        if inspect.isasyncgenfunction(function):
            raise DefinitionError(f"Tool '{options.name}' is an async generator. Return a list instead.")
        return cls(function, options, FunctionParameters(function, options.name, bool(options.type)))

    @classmethod
    def from_beta_tool(cls, beta_tool: Any, given: dict[str, Any]) -> "Tool":
        """A `@beta_tool`, or one of the SDK's classes for the memory tool and its like."""
        # Cache markers are placed by the request, which may hold only four.
        theirs = {key: value for key, value in beta_tool.to_dict().items() if key != "cache_control"}
        options = {key: theirs.pop(key) for key in theirs.keys() & Options.model_fields}
        tool = cls.from_function(
            getattr(beta_tool, "func", None) or _calling(beta_tool.call), options | given
        )
        tool.definition |= theirs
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
            wants_context=(bool(self.parameters.context) and not self.delegates)
            or callable(options.approval),
            delegates=self.delegates,
            shape=self.shape,
            ask_if_lost=options.on_lost == "ask",
            timeout=options.timeout,
            retries=options.retries,
            limits=(Limit(self.name, options.concurrency, rate, period),)
            if options.concurrency or rate
            else (),
        )
        callers = options.allowed_callers or ["direct"]
        with_turns, from_code = options.queue is Queue.TURNS, callers != ["direct"]
        return Rules(member, with_turns, options.per, bool(options.key), "direct" in callers, from_code)

    def key_for(self, arguments: bytes, context: Context) -> str | None:
        """Another tenant's calls with the same key are none of this one's concern."""
        key = self._key(self.parameters.validate(arguments), context) if self._key else None
        return None if key is None else digest(f"{digest(key)} {context.tenant}" if context.tenant else key)

    @property
    def key_takes_context(self) -> bool:
        key = self.options.key
        return callable(key) and "context" in inspect.signature(key).parameters

    def _reader(
        self, option: str, source: str | Callable[..., object]
    ) -> Callable[[Arguments, Context], object]:
        """`source` names an argument, takes some of them by name, or takes them all as one dict. It may
        also take `context`."""
        known = self.parameters.names
        if self.options.type:  # Claude knows its arguments, and the function need not name them.
            known = [*known, *_CLIENT_SIDE_ARGUMENTS]
        if isinstance(source, str):
            if source in known:
                return lambda arguments, _: arguments.get(source)
        elif not inspect.iscoroutinefunction(source):
            parameters = inspect.signature(source).parameters
            ours = ["context"] if "context" in parameters and "context" not in known else []
            taken = [p for p in parameters.values() if p.name not in ours]
            named = [p.name for p in taken if p.name in known]
            unfilled = [p for p in taken if p.name not in known and p.default is p.empty]

            def bound(context: Context) -> Callable[..., object]:
                return functools.partial(source, **dict.fromkeys(ours, context))

            if [p.kind for p in unfilled] == [inspect.Parameter.VAR_KEYWORD]:
                return lambda arguments, context: bound(context)(**arguments)
            # A predicate that sees nothing of the call has a misspelt parameter, and would never ask.
            is_blind = option == "approval" and taken and not (named or ours)
            if not (unfilled or is_blind):
                return lambda arguments, context: bound(context)(
                    **{name: arguments.get(name) for name in named}
                )
            # By its name only: a misspelt argument that got the dict instead could open a gate.
            if len(taken) == len(unfilled) == 1 and unfilled[0].name in _ALL_ARGUMENTS:
                return lambda arguments, context: bound(context)(**{unfilled[0].name: arguments})
        raise DefinitionError(
            f"Tool '{self.name}': {option}={source!r} does not fit its parameters ({', '.join(known)}). "
            "Use a plain function that takes some of them by name, or all of them as the dict `arguments`."
        )


def defaults_for(function: Any, given: dict[str, Any]) -> dict[str, Any]:
    name = getattr(function, "__name__", None)
    if given.get("type"):
        return {"name": client_side_name(given["type"]) or name}
    return {"name": name, "description": describe(function)}


def _calling(method: Callable[[Arguments], Any]) -> Callable[..., Any]:
    async def call_async(**arguments: Any) -> Any:
        return await method(arguments)

    return call_async if inspect.iscoroutinefunction(method) else lambda **arguments: method(arguments)


def key_limit(key: str) -> Limit:
    return Limit(f"key/{key}", concurrency=1, is_key=True)
