"""The client of OpenAI-compatible servers, against a mock."""

import json
import threading
import time

import pytest
from endpoints import endpoint

from tunefork._core.errors import PreparationError, RefusedError
from tunefork._generation.endpoint import Endpoint, Reply


def asking(count):
    return [{"messages": [{"role": "user", "content": str(number)}]} for number in range(count)]


def test_replies_keep_their_order_and_only_so_many_are_asked_at_once():
    together, running, most = threading.Barrier(3, timeout=30), set(), []

    def answer(body):
        running.add(text := body["messages"][0]["content"])
        together.wait()
        most.append(len(running))
        time.sleep(0.01 * (2 - int(text) % 3))
        running.remove(text)
        return text

    with endpoint(answer) as server:
        replies = list(Endpoint(server.url, "m", at_once=3).replies(asking(15)))
    assert (replies, max(most)) == ([Reply(str(number)) for number in range(15)], 3)


def choice(finish_reason="stop", **message):
    return {"message": message, "finish_reason": finish_reason}


def calling(arguments):
    return choice("tool_calls", tool_calls=[{"id": "1", "function": {"name": "f", "arguments": arguments}}])


def test_what_servers_answer_is_read():
    cases = [
        (choice(content=None), Reply()),
        (b'{"choices": []}', Reply()),
        (choice("length", content=[{"type": "text", "text": "a"}]), Reply("a", is_cut_off=True)),
        (choice(content="a", reasoning_content="so"), Reply("a", reasoning="so")),
        (choice("content_filter", content="Half a"), Reply(error="its content filter stopped the reply")),
        (calling('{"x": 1}'), Reply(tool_calls=({"name": "f", "arguments": {"x": 1}},))),
        (calling('{"x": '), Reply(is_malformed=True)),
    ]
    with endpoint(lambda body: cases[int(body["messages"][0]["content"])][0]) as server:
        assert list(Endpoint(server.url, "m").replies(asking(len(cases)))) == [reply for _, reply in cases]


@pytest.mark.parametrize(
    ("given", "cause", "tries"),
    [
        (401, "refused the key", 1),
        (404, "Check the model's name", 1),
        (307, "status 307", 1),
        (429, "status 429", 6),
        (500, "status 500", 6),
        (b"<html>sk-secret</html>", "no chat completion", 1),
        (b'{"choices": [{"message": {"content": 3}}]}', "no chat completion", 1),
    ],
)
def test_a_failure_ends_the_requests_and_never_shows_the_key(given, cause, tries, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    with endpoint(lambda _: given) as server, pytest.raises(PreparationError, match=cause) as caught:
        list(Endpoint(server.url, "m", at_once=1).replies(asking(9)))
    assert "sk-secret" not in str(caught.value)
    assert [each["authorization"] for each in server.requests] == ["Bearer sk-secret"] * tries


def test_a_key_that_cannot_be_sent_is_refused_unshown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-\nsecret")
    with endpoint(str) as server, pytest.raises(RefusedError, match="OPENAI_API_KEY holds a character") as caught:
        Endpoint(server.url, "m")
    assert "secret" not in str(caught.value)


def test_settings_for_another_server_neither_redirect_nor_leak(monkeypatch):
    with endpoint(lambda _: "named") as named, endpoint(lambda _: "other") as other:
        for name in ("OPENAI_API_KEY", "NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
            monkeypatch.setenv(name, "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private")
        assert list(Endpoint(named.url, "m").replies(asking(1))) == [Reply("named")]
    assert ("private" in json.dumps(named.headers), other.requests) == (False, [])
