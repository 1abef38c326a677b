"""Sends concurrent requests to an OpenAI-compatible API. The official client retries, and honours Retry-After."""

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

# This many failures in a row mean that the server or the settings are at fault, not a row.
MAX_FAILURES = 8
# A rejected request is blamed on its row only if the server accepts this trivial one.
PROBE = [{"role": "user", "content": "Say yes."}]
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", re.IGNORECASE)

# Servers' spellings of finish_reason. Any other, such as vLLM's "abort", means that the server aborted the reply.
_FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_CUT_OFF = ("length", "model_length", "max_tokens", "repetition")
_NO_REPLY = {
    "content_filter": "its content filter",
    "refusal": "the model declined",
    "tool_calls": "the model called a tool",
    "function_call": "the model called a tool",
}


class ServerUnavailable(TrainingError):
    """The server is down or overloaded, so the same requests may succeed later."""


@dataclass(frozen=True)
class Completion:
    text: str
    cut_off: bool = False
    refusal: str | None = None  # Why there is no reply, for example because the prompt is too long.
    reasoning: str = ""  # If the server returns it separately from the text.


class Server:
    def __init__(self, settings: ServerSettings, optional: Collection[str] = ()) -> None:
        """`optional` names the request fields that the user did not set. They are dropped if the model rejects them."""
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

    def complete[Key](
        self, requests: Iterable[tuple[Key, dict[str, Any]]], should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Key, Completion]]:
        """Yields completions as they arrive. Waits for the requests in flight before it stops or raises."""
        settings, pending = self.settings, iter(requests)
        in_flight: dict[Future[Completion], Key] = {}
        failure: HalotuneError | None = None  # The first UsageError, or else the latest error.
        n_consecutive = 0
        with ThreadPoolExecutor(settings.concurrency) as pool, self._client() as client:
            while True:
                if n_consecutive >= MAX_FAILURES or isinstance(failure, UsageError) or should_stop():
                    pending = iter(())
                for key, request in islice(pending, settings.concurrency - len(in_flight)):
                    in_flight[pool.submit(self._send, client, request)] = key
                if not in_flight:
                    break
                for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                    key = in_flight.pop(future)
                    if isinstance(error := future.exception(), HalotuneError):
                        failure = failure if isinstance(failure, UsageError) else error
                        n_consecutive += 1
                    else:
                        n_consecutive = 0
                        yield key, future.result()
        if failure:
            raise failure

    def _client(self) -> Any:
        """Hides OPENAI_* variables, or the client would send their organisation, project and headers to any host."""
        from openai import OpenAI

        settings = self.settings
        names = [name for name in os.environ if name.startswith("OPENAI_") and not self.is_openai]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            key = self.key or "none"
            return OpenAI(base_url=settings.url, api_key=key, timeout=settings.timeout, max_retries=settings.retries)
        finally:
            os.environ.update(hidden)

    def _send(self, client: Any, request: dict[str, Any]) -> Completion:
        import openai

        group, body = self.settings.group, self._body(request)
        try:
            for _ in range(1 + self.settings.retries):  # The client does not retry an aborted reply.
                (choice,) = client.chat.completions.create(
                    model=self.settings.model, messages=body["messages"], extra_body=body
                ).choices
                if answer := self._parse(choice.message, choice.finish_reason):
                    return answer
            cause = f"it aborted a reply, with finish_reason {choice.finish_reason!r:.60}"
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            if self.key:
                raise self._usage_error(f"refuses the key in {self.key_variable} ({self._cause(error)}).") from None
            advice = f"Set {group}.key_variable to the name of the environment variable that holds it."
            raise self._usage_error(f"requires a key ({self._cause(error)}). {advice}") from None
        except openai.NotFoundError as error:
            advice = f"Check {group}.model, and that {group}.url is the API's base URL, which usually ends in /v1."
            raise self._usage_error(f"has no such model or endpoint ({self._cause(error)}). {advice}") from None
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if self._drop_unsupported(self._cause(error), body):
                return self._send(client, request)
            if request["messages"] == PROBE:
                advice = f"Check the account and {group}.options. Every answer so far is saved."
                raise self._usage_error(f"refuses every request ({self._cause(error)}). {advice}") from None
            self._send(client, request | {"messages": PROBE, "tools": None, "tool_choice": None})
            return Completion("", refusal=self._cause(error))
        except openai.OpenAIError as error:
            cause = self._cause(error)
        except (AttributeError, TypeError, ValueError):  # The client does not validate responses.
            cause = "its response is not a chat completion"
        raise ServerUnavailable(
            f"{self.settings.url} left requests unanswered: {cause}\nEvery answer so far is saved, and the same "
            f"command asks only for the rest. Check the server, lower {group}.concurrency or raise {group}.timeout."
        )

    def _body(self, request: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's newer models refuse max_tokens, and several other servers ignore or refuse max_completion_tokens."""
        body = {name: value for name, value in (request | self.settings.options).items() if value is not None}
        if self.is_openai or "max_tokens" in self.unsupported or "max_completion_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens", None))
        return {name: value for name, value in body.items() if value is not None and name not in self.unsupported}

    def _drop_unsupported(self, error: str, body: dict[str, Any]) -> bool:
        """Leaves the fields that the error names out of later requests. Returns whether `body` has any of them."""
        fields = {name for name in self.optional if name in error} if "support" in error.lower() else set()
        for name in fields & body.keys() - self.unsupported:
            log(f"{self.settings.model} does not support our default {name}, so it uses its own.")
        if "max_completion_tokens" in error:
            fields.add("max_tokens")
        self.unsupported |= fields & body.keys()
        return bool(fields & body.keys())

    def _parse(self, message: Any, finish_reason: str | None) -> Completion | None:
        """Returns None if the server aborted the reply."""
        if refusal := message.refusal or _NO_REPLY.get(finish_reason or ""):
            return Completion("", refusal=self._cause(refusal))
        if finish_reason not in (*_FINISHED, *_CUT_OFF):
            return None
        text, cut_off = self._redact(message.content or ""), finish_reason in _CUT_OFF
        reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
        if cut_off and not (text or reasoning):
            limit = "max_new_tokens" if self.settings.group == "server" else "judge.options.max_tokens"
            return Completion("", refusal=f"hidden reasoning used all the tokens: raise {limit}")
        if not cut_off and not text and (reasoning or message.content is None):
            return Completion("", refusal="the model ended without a reply")
        return Completion(text, cut_off, reasoning=self._redact(reasoning))

    def _usage_error(self, what: str) -> UsageError:
        return UsageError(f"{self.settings.group}.url={self.settings.url} {what}")

    def _cause(self, error: Exception | str) -> str:
        return first_line(Exception(self._redact(str(error))))

    def _redact(self, text: str) -> str:
        """Some servers echo the API key. A very short key is left alone: it is a placeholder, and may be a word."""
        return text.replace(self.key, "[key]" if len(self.key) >= 8 else self.key)
