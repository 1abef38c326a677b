"""Many requests to an OpenAI-compatible API. The official client does the retries, and honours Retry-After."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any

from halotune.errors import HalotuneError, TrainingError, UsageError, first_line
from halotune.settings import ServerSettings

# This many failures in a row mean that the fault is the server's or the settings', and not a row's.
FAILURES_ALLOWED = 8
# A refusal is the row's own fault only if the server does answer this.
_GREETING = [{"role": "user", "content": "Say yes."}]


@dataclass(frozen=True)
class Answer:
    text: str
    cut_off: bool = False
    refusal: str | None = None
    """Why the server will never answer this request, such as that it is too long."""


class Server:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.key = settings, os.environ.get(settings.key_variable, "").strip()
        if not self.key and settings.key_variable != ServerSettings.key_variable:
            raise UsageError(f"{settings.group}.key_variable names a variable that is not set in the environment.")

    def answers[Key](
        self, requests: Iterable[tuple[Key, dict[str, Any]]], should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Key, Answer]]:
        """In the order of arrival. Before it stops or fails, it waits for every request that is under way."""
        from openai import OpenAI

        settings, pending = self.settings, iter(requests)
        under_way: dict[Future[Answer], Key] = {}
        failures: list[HalotuneError] = []
        in_a_row = 0
        client = OpenAI(
            base_url=settings.url, api_key=self.key or "none", timeout=settings.timeout, max_retries=settings.retries
        )
        with ThreadPoolExecutor(settings.concurrency) as pool, client:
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

    def _ask(self, client: Any, request: dict[str, Any]) -> Answer:
        import openai

        group = self.settings.group
        body = {name: value for name, value in (request | self.settings.options).items() if value is not None}
        try:
            response = client.chat.completions.create(
                model=self.settings.model, messages=body.pop("messages"), extra_body=body
            )
            (choice,) = response.choices
            if choice.finish_reason == "content_filter":
                return Answer("", refusal="its content filter")
            return Answer(self._without_key(choice.message.content or ""), choice.finish_reason == "length")
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise self._mistake(f"refuses the key in {self.settings.key_variable} ({self._cause(error)}).") from None
        except openai.NotFoundError as error:
            advice = f"Check {group}.model, and that {group}.url ends as the API's does, usually in /v1."
            raise self._mistake(f"knows no such model or address ({self._cause(error)}). {advice}") from None
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if request["messages"] == _GREETING:
                advice = f"Check the account and {group}.options. Every answer so far is saved."
                raise self._mistake(f"refuses every request ({self._cause(error)}). {advice}") from None
            self._ask(client, request | {"messages": _GREETING, "tools": None, "tool_choice": None})
            return Answer("", refusal=self._cause(error))
        except openai.OpenAIError as error:
            cause = self._cause(error)
        except (AttributeError, TypeError, ValueError):  # The client does not check what it is sent.
            cause = "what it sent is no chat completion"
        raise TrainingError(
            f"{self.settings.url} left requests unanswered: {cause}\nEvery answer so far is saved, and the same "
            f"command asks only for the rest. Check the server, lower {group}.concurrency or raise {group}.timeout."
        )

    def _mistake(self, what: str) -> UsageError:
        return UsageError(f"{self.settings.group}.url={self.settings.url} {what}")

    def _cause(self, error: Exception) -> str:
        return first_line(Exception(self._without_key(str(error))))

    def _without_key(self, text: str) -> str:
        """Some servers repeat it. A key of a few letters is a placeholder, and may well be a word."""
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text
