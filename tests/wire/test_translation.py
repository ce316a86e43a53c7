"""Whole conversations, and the faults that other gateways are known for, across dialects."""

import json
import re

import pytest

from tests.support import replies
from tests.support.replies import DIALECTS, Answer, chat_chunk
from tests.support.sdks import CLIENTS, SCHEMA
from tests.support.shepherd import events_of

TWO_CITIES = [
    ("call_oslo_0001", "weather", {"city": "Oslo"}),
    ("call_rome_0002", "weather", {"city": "Rome"}),
]
PNG = "iVBORw0KGgo+/w=="
USER = {"role": "user", "content": "Hi"}


def chat_call(call_id="c1", name="f", arguments="{}"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def call_chunk(index, arguments, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return chat_chunk({"tool_calls": [{"index": index, "id": call_id, "function": function}]})


def messages(hub, backend, **fields):
    return hub.post(
        "/v1/messages", {"model": f"{backend}/m", "max_tokens": 4000, "messages": [USER]} | fields
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("backend", DIALECTS)
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_with_signed_reasoning(hub, mock, client, backend, stream):
    signature = f"U0lHTkVE{client[:4]}{int(stream)}AAA"
    calls = [(f"{i}_{client}{stream}", name, arguments) for i, name, arguments in TWO_CITIES]
    mock.once(Answer(["Let me", " look."], calls, "Two cities.", signature), Answer(["Sunny"]))
    conversation = CLIENTS[client](hub, f"{backend}/m")

    first = conversation.say("Weather?", stream)
    assert (first.text, first.thought, first.finish) == ("Let me look.", "Two cities.", "calls")
    assert first.calls == [(name, arguments) for _, name, arguments in calls]
    assert first.usage == (11, 7)
    assert conversation.say("21 degrees", stream).text == "Sunny"

    sent = mock.last.raw.decode()
    assert (sent.count("21 degrees"), sent.count("Oslo"), sent.count("Rome")) == (2, 1, 1)
    assert "interrupted" not in sent
    if backend == "gemini" and client != backend:
        _, model, results = mock.last.body["contents"]
        assert [part.get("thoughtSignature") for part in model["parts"]] == [None, signature, None]
        assert [list(part) for part in results["parts"]] == [["functionResponse"]] * 2
    elif backend == "anthropic":
        thinking = {"type": "thinking", "thinking": "Two cities.", "signature": signature}
        assert mock.last.body["messages"][1]["content"][0] == thinking
    elif backend in ("openai-responses", "gemini"):
        assert signature in sent


@pytest.mark.parametrize("after", DIALECTS)
@pytest.mark.parametrize("before", ["anthropic", "gemini", "openai-responses", "openai"])
@pytest.mark.parametrize("client", ["anthropic", "gemini", "openai-responses"])
def test_reasoning_never_goes_to_a_model_that_did_not_sign_it(hub, mock, client, before, after):
    mock.once(Answer(["ok"], TWO_CITIES[:1], "Private thought.", "U0lHTkVE"))
    conversation = CLIENTS[client](hub, f"{before}/first")
    conversation.say("Weather?", stream=False)
    if client == before == after:
        # Relayed both times, the history is not read: the provider's refusal is what tells.
        mock.once(lambda seen: seen.refuse(400, "Invalid `signature` in `thinking` block"))
    conversation.model = f"{after}/second"
    assert conversation.say("21 degrees", stream=False).text == "Hello there"
    for foreign in (b"U0lHTkVE", b"c2hlcGhlcmQ6", b"Private thought.", b"_shep"):
        assert foreign not in mock.last.raw


def test_one_keys_signatures_are_not_lent_to_another(hub, mock):
    mock.once(Answer([], [("call_of_first_key", "weather", {})], "Private.", "U0lHTkVE"))
    first = CLIENTS["openai"](hub, "anthropic/m")
    first.say("Weather?", stream=False)
    history = [
        *first.history,
        {"role": "tool", "tool_call_id": "call_of_first_key", "content": "x"},
    ]
    hub.chat(hub.record["owner_key"], model="anthropic/m", messages=history)
    assert b"Private." not in mock.last.raw


@pytest.mark.parametrize("client", ["anthropic", "gemini", "openai-responses"])
@pytest.mark.parametrize(
    "chunks",
    [
        [call_chunk(0, '{"d":1}', "f"), call_chunk(0, '{"d":2}', "f")],
        [call_chunk(0, '{"d":1}', "f", "a"), call_chunk(0, '{"d":2}', "f", "b")],
        [
            call_chunk(0, '{"d', "f", "a"),
            call_chunk(0, '":1}', "f", "a"),
            call_chunk(1, '{"d":2}', "f", "b"),
        ],
        [
            call_chunk(0, "", "f", "a"),
            call_chunk(1, '{"d":', "f", "b"),
            call_chunk(0, '{"d":1}'),
            call_chunk(1, "2}"),
        ],
    ],
    ids=["one index, no ids", "one index", "repeated name", "interleaved"],
)
def test_calls_stay_apart_and_stop_means_tool_calls(hub, mock, client, chunks):
    mock.once(lambda seen: seen.stream([*chunks, chat_chunk({}, "stop")]))
    heard = CLIENTS[client](hub, "openai/m").say("Hi", stream=True)
    assert (heard.calls, heard.finish) == ([("f", {"d": 1}), ("f", {"d": 2})], "calls")


def test_a_cut_call_is_neither_mended_nor_hidden(hub, mock):
    cut = '{"path":"a.txt","body":"Dear'
    choice = {"message": {"tool_calls": [chat_call(arguments=cut)]}, "finish_reason": "length"}
    mock.always(lambda seen: seen.send(200, {"choices": [choice]}))
    heard = {name: sdk(hub, "openai/m").say("Hi", stream=False) for name, sdk in CLIENTS.items()}
    assert {each.finish for each in heard.values()} == {"length"}
    assert heard["anthropic"].calls == [("f", {"INVALID_JSON": cut})]
    assert heard["openai-responses"].calls == [("f", None)]
    assert heard["gemini"].calls == []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_filtered_200_stays_a_200_with_its_usage(hub, mock, client):
    choice = {"message": {"role": "assistant", "content": None}, "finish_reason": "content_filter"}
    usage = {"prompt_tokens": 9, "completion_tokens": 0}
    blocked = {
        "promptFeedback": {"blockReason": "SAFETY"},
        "usageMetadata": {"promptTokenCount": 9},
    }
    for backend, body in (("azure", {"choices": [choice], "usage": usage}), ("gemini", blocked)):
        if backend != client:
            mock.once(lambda seen, body=body: seen.send(200, body))
            heard = CLIENTS[client](hub, f"{backend}/m").say("Hi", stream=False)
            assert (heard.finish, heard.usage) == ("filtered", (9, 0))


def test_cached_tokens_are_counted_once(hub, mock):
    usage = {"input_tokens": 6, "cache_creation_input_tokens": 1000, "cache_read_input_tokens": 30}
    reply = json.loads(replies.whole("anthropic", Answer())) | {
        "usage": usage | {"output_tokens": 2}
    }
    mock.once(lambda seen: seen.send(200, reply))
    got = hub.chat(model="anthropic/m").json()["usage"]
    assert (got["prompt_tokens"], got["total_tokens"]) == (1036, 1038)
    assert got["prompt_tokens_details"]["cached_tokens"] == 30


def test_responses_events_are_announced_numbered_and_keep_their_ids(hub, mock):
    mock.once(Answer(["a", "b"], TWO_CITIES, "hm"))
    events = events_of(
        hub.post("/v1/responses", {"model": "openai/m", "input": "Hi", "stream": True}).text
    )
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    announced = []
    for event in events:
        if event["type"] == "response.output_item.added":
            announced.append(event["item"]["id"])
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (announced[-1], len(announced) - 1)
    assert [item["id"] for item in events[-1]["response"]["output"]] == announced


def test_codexs_namespaced_and_free_text_tools_come_back_as_they_went(hub, mock):
    tools = [
        {"type": "namespace", "name": "clock", "tools": [{"type": "function", "name": "sleep"}]},
        {"type": "custom", "name": "exec"},
    ]

    def call_both(seen):
        sleep, run = (tool["name"] for tool in seen.body["tools"])
        seen.answer(Answer([], [("a", sleep, {}), ("b", run, {"input": "1 + 1"})]))

    mock.once(call_both)
    asked = {"model": "anthropic/m", "input": [USER], "tools": tools}
    output = hub.post("/v1/responses", asked).json()["output"]
    assert (output[0]["namespace"], output[0]["name"]) == ("clock", "sleep")
    assert (output[1]["type"], output[1]["input"]) == ("custom_tool_call", "1 + 1")
    hub.post("/v1/responses", asked | {"input": [USER, *output]})
    again = [block["name"] for block in mock.last.body["messages"][1]["content"]]
    assert again == [tool["name"] for tool in mock.last.body["tools"]]


def test_odd_tool_names_get_distinct_legal_aliases_and_are_mapped_back(hub, mock):
    names = ["calendar.list", "calendar:list", "9" * 100]
    mock.once(
        lambda seen: seen.answer(
            Answer([], [(f"c{n}", t["name"], {}) for n, t in enumerate(seen.body["tools"])])
        )
    )
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    calls = hub.chat(model="anthropic/m", tools=tools).json()["choices"][0]["message"]["tool_calls"]
    assert [call["function"]["name"] for call in calls] == names
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", t["name"]) for t in mock.last.body["tools"])


def test_schemas_are_fitted_to_the_provider(hub, mock):
    either = [
        SCHEMA,
        {"properties": {"city": {"const": 1}, "zip": {"anyOf": []}}, "required": ["city", "zip"]},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": either}}}]
    hub.chat(model="anthropic/m", tools=tools)
    properties = {"city": {"anyOf": [{"type": "string"}, {"const": 1}]}, "zip": {"anyOf": []}}
    folded = {"type": "object", "properties": properties, "required": ["city"]}
    assert mock.last.body["tools"][0]["input_schema"] == folded
    hub.chat(model="gemini/m", tools=tools)
    assert mock.last.body["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"] == folded


def test_geminis_own_schema_dialect_becomes_json_schema(hub, mock):
    schema = {
        "type": "OBJECT",
        "properties": {"max_items": {"type": "ARRAY", "max_items": "3", "nullable": True}},
    }
    config = {"response_mime_type": "application/json", "response_schema": schema, "top_k": 40.0}
    body = {"contents": {"parts": {"text": "Hi"}}, "generation_config": config}
    assert hub.post("/v1beta/models/openai/m:generateContent", body).status_code == 200
    converted = {
        "type": "object",
        "properties": {"max_items": {"type": ["array", "null"], "maxItems": 3}},
    }
    assert mock.last.body["response_format"]["json_schema"]["schema"] == converted
    assert mock.last.body["top_k"] == 40


def test_a_damaged_history_is_repaired(hub, mock):
    long_id = "x" * 44
    calls = [chat_call(long_id, arguments=""), chat_call("lost")]
    history = [
        USER,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "user", "content": "Well?"},
        {"role": "tool", "tool_call_id": long_id, "content": "done"},
        {"role": "tool", "tool_call_id": "stray", "content": "late"},
    ]
    hub.chat(model="anthropic/m", messages=history)
    _, asked, answered = (message["content"] for message in mock.last.body["messages"])
    assert [(block["type"], block["input"]) for block in asked] == [("tool_use", {})] * 2
    assert len(asked[0]["id"]) <= 40
    assert [block["tool_use_id"] for block in answered[:2]] == [block["id"] for block in asked]
    assert (answered[0]["content"], answered[1]["is_error"]) == ("done", True)
    assert [answered[2]["text"], answered[-1]["text"]] == ["Well?", "late"]


def test_an_image_in_a_tool_result_follows_the_run_of_tool_messages(hub, mock):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    calls = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": i, "content": c}
        for i, c in (("a", [image]), ("b", "ok"))
    ]
    history = [USER, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    messages(hub, "openai", messages=history)
    sent = mock.last.body["messages"]
    assert [message["role"] for message in sent[2:]] == ["tool", "tool", "user"]
    assert sent[-1]["content"][0]["image_url"]["url"] == f"data:image/png;base64,{PNG}"


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        (
            "anthropic",
            {
                "max_tokens": 50,
                "temperature": 0.2,
                "stop_sequences": ["END"],
                "tool_choice": {"type": "tool", "name": "f"},
            },
        ),
        (
            "gemini",
            {
                "toolConfig": {
                    "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}
                }
            },
        ),
        ("azure", {"max_completion_tokens": 50, "max_tokens": None}),
    ],
)
def test_settings_arrive_under_the_providers_names(hub, mock, backend, expected):
    tool = {"type": "function", "function": {"name": "f"}}
    hub.chat(
        model=f"{backend}/m",
        max_tokens=50,
        temperature=0.2,
        stop="END",
        tools=[tool],
        tool_choice=tool,
    )
    assert {name: mock.last.body.get(name) for name in expected} == expected


def test_ollama_is_told_not_to_truncate(hub, mock):
    hub.chat(model="ollama/m", seed=1, response_format={"type": "json_object"})
    sent = mock.last.body
    assert (sent["truncate"], sent["shift"], sent["stream"]) == (False, False, False)
    assert (sent["options"], sent["format"]) == ({"seed": 1}, "json")


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        ("claude-sonnet-4-5", {"type": "enabled", "budget_tokens": 2048}),
        ("claude-opus-4-7", {"type": "adaptive"}),
    ],
)
def test_effort_becomes_the_thinking_that_the_model_knows(hub, mock, model, thinking):
    reply = hub.chat(model=f"anthropic/{model}", reasoning_effort="low", temperature=0)
    assert (mock.last.body["thinking"], mock.last.body.get("temperature")) == (thinking, None)
    assert reply.headers["X-Shepherd-Dropped"] == "temperature"


def test_cache_marks_go_where_they_are_understood(hub, mock):
    marked = [
        {"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    ]
    hub.chat(model="anthropic/m", messages=[{"role": "system", "content": marked}, USER])
    assert mock.last.body["system"] == marked
    messages(hub, "openrouter", system=marked)
    assert mock.last.body["messages"][0]["content"] == marked
    assert messages(hub, "openai", system=marked).headers["X-Shepherd-Dropped"] == "cache_control"
    assert mock.last.body["messages"][0]["content"] == "Rules"


@pytest.mark.parametrize(
    ("path", "backend", "fields", "named"),
    [
        ("chat/completions", "anthropic", {"n": 2}, "`n`"),
        ("chat/completions", "anthropic", {"logprobs": True}, "`logprobs`"),
        ("chat/completions", "anthropic", {"seed": 1}, "`seed`"),
        ("chat/completions", "anthropic", {"presence_penalty": 1}, "`presence_penalty`"),
        (
            "chat/completions",
            "anthropic",
            {"response_format": {"type": "json_object"}},
            "`response_format`",
        ),
        ("chat/completions", "gemini", {"novel": 1}, "`novel`"),
        ("chat/completions", "gemini", {"messages": [{"role": "user", "content": 5}]}, "messages"),
        ("messages", "openai-responses", {"stop_sequences": ["x"]}, "`stop_sequences`"),
        ("messages", "openai", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2025"),
        (
            "messages",
            "openai",
            {"tools": [{"type": "web_search_20250305"}], "tool_choice": {"type": "any"}},
            "`tool_choice`",
        ),
        ("responses", "anthropic", {"background": True}, "`background`"),
        ("responses", "anthropic", {"tools": [{"type": "file_search"}]}, "file_search"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(hub, mock, path, backend, fields, named):
    history = {"input" if path == "responses" else "messages": [USER]}
    refused = hub.post(f"/v1/{path}", {"model": f"{backend}/m"} | history | fields)
    assert refused.status_code == 400
    assert named in refused.json()["error"]["message"]
    assert not mock.requests


def test_what_can_be_done_without_is_named_in_a_header(hub, mock):
    search = {"type": "web_search_20250305", "name": "web_search"}
    reply = messages(hub, "gemini", tools=[search], context_management={"edits": []})
    assert reply.headers["X-Shepherd-Dropped"] == "context_management, web_search"
    neutral = hub.chat(model="gemini/m", n=1, frequency_penalty=0, logprobs=False, user=None)
    assert "X-Shepherd-Dropped" not in neutral.headers


@pytest.mark.parametrize(("depth", "status"), [(200, 200), (300, 400)])
def test_nesting_is_limited_where_json_is_decoded(hub, mock, depth, status):
    arguments = '{"a":' * depth + '"{{{{"' + "}" * depth
    history = [USER, {"role": "assistant", "tool_calls": [chat_call(arguments=arguments)]}]
    assert hub.chat(model="anthropic/m", messages=history).status_code == status


@pytest.mark.parametrize("backend", DIALECTS)
def test_tokens_are_counted_by_the_provider_or_else_estimated(hub, mock, backend):
    text, model = "word " * 400, f"{backend}/m"
    claude, gemini = CLIENTS["anthropic"](hub, model).sdk, CLIENTS["gemini"](hub, model).sdk
    counts = {
        "anthropic": claude.messages.count_tokens(
            model=model, messages=[{"role": "user", "content": text}]
        ).input_tokens,
        "gemini": gemini.models.count_tokens(model=model, contents=text).total_tokens,
    }
    for client, count in counts.items():
        assert count == 42 if client == backend else 400 < count < 600


@pytest.mark.parametrize("backend", ["gemini", "openai"])
def test_without_alt_sse_a_gemini_stream_is_an_array(hub, mock, backend):
    body = {"contents": [{"parts": [{"text": "Hi"}]}]}
    chunks = hub.post(f"/v1beta/models/{backend}/m:streamGenerateContent", body).json()
    texts = [
        part["text"] for chunk in chunks for part in chunk["candidates"][0]["content"]["parts"]
    ]
    assert "".join(texts) == "Hello there"


@pytest.mark.parametrize("backend", ["openai", "anthropic"])
def test_geminis_streamed_chat_keeps_its_turns_whole(hub, mock, backend):
    mock.once(Answer(["Hel", "lo", " ", "Ann", "\n", "!"], thought="Private."))
    sdk = CLIENTS["gemini"](hub, "").sdk
    chat = sdk.chats.create(model=f"{backend}/m")
    chunks = list(chat.send_message_stream("I am Ann"))
    assert not any(part.thought for chunk in chunks for part in chunk.candidates[0].content.parts)
    list(chat.send_message_stream("Who am I?"))
    assert [message["role"] for message in mock.last.body["messages"]] == [
        "user",
        "assistant",
        "user",
    ]
    assert b'"Hello Ann\\n!"' in mock.last.raw


def test_an_output_schema_is_as_strict_as_the_provider_can_make_it(hub, mock):
    age = {"type": "integer", "minimum": 0}
    schema = {"type": "object", "properties": {"minimum": age}, "required": ["minimum"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert (
        hub.chat(model="anthropic/m", response_format=wanted).headers["X-Shepherd-Dropped"]
        == "minimum"
    )
    fitted = mock.last.body["output_config"]["format"]["schema"]
    assert fitted["properties"] == {"minimum": {"type": "integer", "description": '{"minimum":0}'}}
    for each, strict in ((fitted, True), (schema, False)):
        messages(hub, "azure", output_config={"format": {"type": "json_schema", "schema": each}})
        assert mock.last.body["response_format"]["json_schema"]["strict"] is strict


@pytest.mark.parametrize("schema", [b'{"maximum":1e999}', b'{"properties":5}', b'{"$defs":[]}'])
@pytest.mark.parametrize("backend", ["anthropic", "openai"])
def test_an_odd_schema_is_no_failure_of_ours(hub, mock, backend, schema):
    config = b'{"responseJsonSchema":%b}' % schema
    body = b'{"contents":[{"parts":[{"text":"Hi"}]}],"generationConfig":%b}' % config
    assert hub.post(f"/v1beta/models/{backend}/m:generateContent", body).status_code in (200, 400)


def test_many_references_to_one_branch_are_folded_once(hub, mock):
    large = {"properties": {f"p{n}": {"type": "string"} for n in range(30_000)}}
    schema = {"$defs": {"a": large}, "anyOf": [{"$ref": "#/$defs/a"}] * 30_000}
    hub.chat(model="anthropic/m", tools=[{"function": {"name": "f", "parameters": schema}}])
    assert mock.last.body["tools"][0]["input_schema"]["properties"] == large["properties"]


def test_a_call_that_grows_after_it_was_whole_fails_the_turn(hub, mock):
    chunks = [call_chunk(0, "{}", "f", "a"), call_chunk(0, '{"d":2}'), chat_chunk({}, "stop")]
    mock.once(lambda seen: seen.stream(chunks))
    assert events_of(messages(hub, "openai", stream=True).text)[-1]["type"] == "error"


def test_a_repeated_name_with_no_id_is_one_call_and_its_id_is_made_legal(hub, mock):
    chunks = [call_chunk(0, '{"d"', "f", "functions.f:0"), call_chunk(0, ":1}", "f", "")]
    mock.once(lambda seen: seen.stream([*chunks, chat_chunk({}, "stop")]))
    (call,) = messages(hub, "openai").json()["content"]
    assert call["input"] == {"d": 1}
    assert re.fullmatch(r"[\w-]+", call["id"])


def test_a_history_always_ends_with_something_to_answer(hub, mock):
    answered = [USER, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": ""}]
    for history in (answered, [{"role": "system", "content": "Greet."}]):
        hub.chat(model="anthropic/m", messages=history)
        assert mock.last.body["messages"][-1]["role"] == "user"


@pytest.mark.parametrize(
    ("usage", "least"),
    [
        (
            {
                "prompt_tokens": 10,
                "completion_tokens": 5,
                "total_tokens": 315,
                "completion_tokens_details": {"reasoning_tokens": 300},
            },
            305,
        ),
        ({"prompt_tokens": 0, "completion_tokens": 0}, 1),
    ],
)
def test_usage_that_is_reported_apart_or_as_zero_still_counts(hub, mock, usage, least):
    mock.once(
        lambda seen: seen.send(
            200, json.loads(replies.whole("openai", Answer())) | {"usage": usage}
        )
    )
    assert messages(hub, "openai").json()["usage"]["output_tokens"] >= least
