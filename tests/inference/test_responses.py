"""What a server is sent, and which of its answers count as replies."""

import httpx2
import pytest

from halotune.inference.server import Server
from halotune.settings import ServerSettings
from tests.support.mock_server import completion, failure, serving

KEY = "sk-a-key-for-the-tests"
ACCOUNT = {
    "OPENAI_API_KEY": KEY,
    "OPENAI_ADMIN_KEY": "sk-the-admins",
    "OPENAI_ORG_ID": "org-mine",
    "OPENAI_PROJECT_ID": "proj-mine",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: gateway-secret",
}
SAMPLE = [{"prompt": "Hi", "completion": "Hello."}]


@pytest.fixture(autouse=True)
def _account(monkeypatch):
    for name, value in ACCOUNT.items():
        monkeypatch.setenv(name, value)


def api(group, server, **more):
    return {f"{group}.{name}": value for name, value in ({"url": server.url, "model": "m"} | more).items()}


def prompts(names):
    return [{"prompt": name} for name in names]


@pytest.mark.parametrize(
    ("url", "key_variable", "expected"),
    [
        ("https://api.openai.com/v1", None, {KEY, "org-mine", "proj-mine", "gateway-secret"}),
        ("https://eu.api.openai.com/v1", None, {KEY, "org-mine", "proj-mine", "gateway-secret"}),
        ("http://api.openai.com/v1", None, set()),
        ("https://api.openai.com.other.invalid/v1", None, set()),
        ("https://other.invalid/api.openai.com/v1", None, set()),
        ("https://other.invalid/v1", "OPENAI_API_KEY", {KEY}),
    ],
)
def test_openais_account_goes_to_openai_alone(monkeypatch, url, key_variable, expected):
    """The client's sending is replaced, so no request leaves the process."""
    sent = []

    def send(_client, request, **_):
        sent.extend(value.removeprefix("Bearer ") for value in request.headers.values())
        return httpx2.Response(
            200, text=completion("Yes.")[1], headers={"Content-Type": "application/json"}, request=request
        )

    monkeypatch.setattr(httpx2.Client, "send", send)
    server = Server(ServerSettings(url=url, model="m", key_variable=key_variable))
    ((_, answer),) = server.complete([(0, {"messages": []})], bool)
    assert answer.text == "Yes."
    assert {*sent} & {*ACCOUNT.values(), "gateway-secret"} == expected


def test_another_server_gets_no_key_and_its_refusal_says_how_to_give_one(run_mode):
    with serving(lambda _: failure(401)) as server:
        assert "judge.key_variable" in run_mode("label", SAMPLE, api("judge", server), 2)
        assert "server.key_variable" in run_mode("sample", prompts("a"), api("server", server), 2)
    assert server.keys == {"Bearer none"}


def test_only_what_the_model_wrote_is_a_sample(run_mode):
    answers = {
        "whole": completion("Yes."),
        "refused": completion(None, refusal="I cannot help."),
        "refused with text": completion("I cannot", "refusal"),
        "filtered": completion("Well", "content_filter"),
        "a call": completion(None, "tool_calls"),
        "hidden reasoning": completion("", "length"),
        "only reasoning": completion(None, reasoning="Hm."),
        "reasoning": completion("\n\nYes.", reasoning="\nHm.\n"),
        "reasoning_content": completion("No.", reasoning_content="Ah."),
        "cut in reasoning": completion(None, "length", reasoning="Hm"),
        "out of context": completion("Ye", "model_length"),
    }
    with serving(lambda request: answers[request["messages"][0]["content"]]) as server:
        run = run_mode("sample", prompts(answers), api("server", server))
    assert {row["prompt"]: (row["completion"], row["cut_off"]) for row in run.lines("samples.jsonl")} == {
        "whole": ("Yes.", False),
        "reasoning": ("<think>\nHm.\n</think>\n\nYes.", False),
        "reasoning_content": ("<think>\nAh.\n</think>\n\nNo.", False),
        "cut in reasoning": ("<think>\nHm", True),
        "out of context": ("Ye", True),
    }
    assert run.summary["refused"] == 6


@pytest.mark.parametrize("reason", ["abort", "error", "insufficient_system_resource"])
def test_an_aborted_reply_is_asked_for_again(run_mode, reason):
    answers = [*[completion("Half a", reason)] * 3, completion("A whole one.")]
    with serving(lambda _: answers.pop(0)) as server:
        settings = api("server", server, retries=1) | {"exp_name": "one"}
        assert reason in run_mode("sample", prompts("a"), settings, 1)
        assert run_mode("sample", prompts("a"), settings).completions == ["A whole one."]


def test_a_verdict_is_not_read_from_reasoning_or_a_refusal(run_mode):
    answers = [
        completion("Score: 3", reasoning="Score: 9"),
        completion(None, reasoning="Score: 9"),
        completion("Score: 9", refusal="No."),
    ]
    rows = [{"prompt": "Hi", "completion": text} for text in "abc"]
    with serving(lambda _: answers.pop(0)) as server:
        run = run_mode("label", rows, api("judge", server, concurrency=1) | {"feedback": "scored"})
    assert [row["score"] for row in run.lines("feedback.jsonl")] == [3]


def as_openais_reasoning_models(request):
    if "max_tokens" in request:
        return failure(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    if "temperature" in request:
        return failure(400, f"Unsupported value: 'temperature' does not support {request['temperature']}.")
    if "top_p" in request:
        return failure(400, "Unsupported parameter: 'top_p' is not supported with this model.")
    return completion(f"Score: {request['max_completion_tokens'] % 10}")


def test_a_model_that_refuses_max_tokens_and_temperature_works_by_default(run_mode):
    with serving(as_openais_reasoning_models) as server:
        run = run_mode("sample", prompts("abc"), api("server", server, concurrency=1) | {"max_new_tokens": 7})
        assert run.completions == ["Score: 7"] * 3
        assert len(server.requests) == 3 + 3  # Each field is refused once.
        settings = api("judge", server) | {"feedback": "scored"}
        for name in ("max_tokens", "max_completion_tokens"):
            run = run_mode("label", SAMPLE, settings | {f"judge.options.{name}": 2006})
            assert run.summary["mean_score"] == 6


@pytest.mark.parametrize("typed", [{"temperature": 0.3}, {"top_p": 0.5}, {"server.options.temperature": 0.3}])
def test_a_field_that_the_user_set_is_never_dropped(run_mode, typed):
    with serving(as_openais_reasoning_models) as server:
        assert "Unsupported" in run_mode("sample", prompts("a"), api("server", server) | typed, 2)
