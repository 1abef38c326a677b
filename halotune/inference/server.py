"""Many requests to an OpenAI-compatible API. The official client does the retries, and honours Retry-After."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any

from halotune.core.console import log
from halotune.core.errors import HalotuneError, TrainingError, UsageError, first_line
from halotune.settings import ServerSettings

# This many failures in a row mean that the fault is the server's or the settings', and not a row's.
FAILURES_ALLOWED = 8
# A refusal is the row's own fault only if the server does answer this.
GREETING = [{"role": "user", "content": "Say yes."}]
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", re.IGNORECASE)

# Servers' spellings of finish_reason. Any other, such as vLLM's "abort", means that the server broke off.
_WHOLE = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_CUT_OFF = ("length", "model_length", "max_tokens", "repetition")
_NO_REPLY = {
    "content_filter": "its content filter",
    "refusal": "the model declined",
    "tool_calls": "the model called a tool",
    "function_call": "the model called a tool",
}


class Unanswered(TrainingError):
    """The server is down or overloaded, so the same requests may succeed later."""


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool = False
    refusal: str | None = None
    """Why this request gets no reply, such as that it is too long."""
    reasoning: str = ""
    """What the model wrote before the text, if the server gives that apart."""


class Server:
    def __init__(self, settings: ServerSettings, optional: Collection[str] = ()) -> None:
        """`optional` fields hold only our own defaults, and are left out for a model that does not support them."""
        self.settings, self.is_openai = settings, bool(_OPENAI.match(settings.url or ""))
        self.key_variable = settings.key_variable or ("OPENAI_API_KEY" if self.is_openai else None)
        self.key = os.environ.get(self.key_variable, "").strip() if self.key_variable else ""
        if self.key_variable and not self.key:
            raise UsageError(
                f"The key for {settings.group}.url is read from an environment variable that is not set. Set "
                f"{'the one that' if settings.key_variable else 'OPENAI_API_KEY, or one that'} "
                f"{settings.group}.key_variable names."
            )
        self.optional = {*optional} - settings.options.keys()
        self.unsupported: set[str] = set()

    def answers[Key](
        self, requests: Iterable[tuple[Key, dict[str, Any]]], should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Key, Answer]]:
        """In the order of arrival. Before it stops or fails, it waits for every request that is under way."""
        settings, pending = self.settings, iter(requests)
        under_way: dict[Future[Answer], Key] = {}
        failures: list[HalotuneError] = []
        in_a_row = 0
        with ThreadPoolExecutor(settings.concurrency) as pool, self._client() as client:
            while True:
                is_hopeless = in_a_row >= FAILURES_ALLOWED or any(isinstance(one, UsageError) for one in failures)
                if is_hopeless or should_stop():
                    pending = iter(())
                for key, request in islice(pending, settings.concurrency - len(under_way)):
                    under_way[pool.submit(self._ask, client, request)] = key
                if not under_way:
                    break
                for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                    key = under_way.pop(future)
                    if isinstance(error := future.exception(), HalotuneError):
                        failures.append(error)
                        in_a_row += 1
                    else:
                        in_a_row = 0
                        yield key, future.result()
        if failures:
            raise next((error for error in failures if isinstance(error, UsageError)), failures[-1])

    def _client(self) -> Any:
        """Left to itself, it sends any host the organisation, project and headers that OPENAI_* variables name."""
        from openai import OpenAI

        settings = self.settings
        names = [name for name in os.environ if name.startswith("OPENAI_") and not self.is_openai]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            key = self.key or "none"
            return OpenAI(base_url=settings.url, api_key=key, timeout=settings.timeout, max_retries=settings.retries)
        finally:
            os.environ.update(hidden)

    def _ask(self, client: Any, request: dict[str, Any]) -> Answer:
        import openai

        group, body = self.settings.group, self._body(request)
        try:
            for _ in range(1 + self.settings.retries):  # To the client, a reply that was broken off is a success.
                (choice,) = client.chat.completions.create(
                    model=self.settings.model, messages=body["messages"], extra_body=body
                ).choices
                if answer := self._answer(choice.message, choice.finish_reason):
                    return answer
            cause = f"it broke off a reply, with finish_reason {choice.finish_reason!r:.60}"
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            if self.key:
                raise self._mistake(f"refuses the key in {self.key_variable} ({self._cause(error)}).") from None
            advice = f"Set {group}.key_variable to the name of the environment variable that holds it."
            raise self._mistake(f"wants a key ({self._cause(error)}). {advice}") from None
        except openai.NotFoundError as error:
            advice = f"Check {group}.model, and that {group}.url ends as the API's does, usually in /v1."
            raise self._mistake(f"knows no such model or address ({self._cause(error)}). {advice}") from None
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if self._learns_from(self._cause(error), body):
                return self._ask(client, request)
            if request["messages"] == GREETING:
                advice = f"Check the account and {group}.options. Every answer so far is saved."
                raise self._mistake(f"refuses every request ({self._cause(error)}). {advice}") from None
            self._ask(client, request | {"messages": GREETING, "tools": None, "tool_choice": None})
            return Answer("", refusal=self._cause(error))
        except openai.OpenAIError as error:
            cause = self._cause(error)
        except (AttributeError, TypeError, ValueError):  # The client does not check what it is sent.
            cause = "what it sent is no chat completion"
        raise Unanswered(
            f"{self.settings.url} left requests unanswered: {cause}\nEvery answer so far is saved, and the same "
            f"command asks only for the rest. Check the server, lower {group}.concurrency or raise {group}.timeout."
        )

    def _body(self, request: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's newer models refuse max_tokens, and several other servers ignore or refuse its successor."""
        body = {name: value for name, value in (request | self.settings.options).items() if value is not None}
        if self.is_openai or "max_tokens" in self.unsupported or "max_completion_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens", None))
        return {name: value for name, value in body.items() if value is not None and name not in self.unsupported}

    def _learns_from(self, complaint: str, body: dict[str, Any]) -> bool:
        """Whether the complaint is about a field of this request that later ones will do without."""
        fields = {name for name in self.optional if name in complaint} if "support" in complaint.lower() else set()
        for name in fields & body.keys() - self.unsupported:
            log(f"{self.settings.model} does not support our default {name}, so it uses its own.")
        if "max_completion_tokens" in complaint:
            fields.add("max_tokens")
        self.unsupported |= fields & body.keys()
        return bool(fields & body.keys())

    def _answer(self, message: Any, finish_reason: str | None) -> Answer | None:
        """None if the server broke off."""
        if refusal := message.refusal or _NO_REPLY.get(finish_reason or ""):
            return Answer("", refusal=self._cause(refusal))
        if finish_reason not in (*_WHOLE, *_CUT_OFF):
            return None
        text, cut_off = self._without_key(message.content or ""), finish_reason in _CUT_OFF
        reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
        if cut_off and not (text or reasoning):
            limit = "max_new_tokens" if self.settings.group == "server" else "judge.options.max_tokens"
            return Answer("", refusal=f"hidden reasoning took every token: raise {limit}")
        if not cut_off and not text and (reasoning or message.content is None):
            return Answer("", refusal="the model ended without a reply")
        return Answer(text, cut_off, reasoning=self._without_key(reasoning))

    def _mistake(self, what: str) -> UsageError:
        return UsageError(f"{self.settings.group}.url={self.settings.url} {what}")

    def _cause(self, error: Exception | str) -> str:
        return first_line(Exception(self._without_key(str(error))))

    def _without_key(self, text: str) -> str:
        """Some servers repeat it. A key of a few letters is a placeholder, and may well be a word."""
        return text.replace(self.key, "[key]" if len(self.key) >= 8 else self.key)
