"""The clients of other servers, changed in nothing but the address.

It runs in the frameworks' own environment. Its argument is the server's address.
"""

import json
import sys

import anthropic
import litellm
from huggingface_hub import InferenceClient

URL = sys.argv[1]
litellm.telemetry = False
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = "It is snowing in Oslo."
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}
WEATHER = {"name": "weather", "description": "Gives the weather in a city."}
TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
QUERY = "Where do cats sleep?"
DOCUMENTS = ["The bridge is closed.", "Cats sleep in the sun."]


def round_trip(complete):
    """`complete` takes a chat in OpenAI's form."""
    (call,) = complete([QUESTION]).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    function = {"name": call.function.name, "arguments": call.function.arguments}
    calls = [{"id": call.id, "type": "function", "function": function}]
    answer = {"role": "assistant", "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    return complete([QUESTION, answer, result]).choices[0].message.content


def anthropic_client():
    client = anthropic.Anthropic(base_url=URL, api_key="unused")
    asking = {"model": "chat", "tools": [WEATHER | {"input_schema": CITY}]}
    with client.messages.stream(messages=[QUESTION], max_tokens=99, **asking) as stream:
        answer = stream.get_final_message()
    call = answer.content[-1]
    assert (answer.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    messages = [
        QUESTION,
        {"role": "assistant", "content": answer.content},
        {"role": "user", "content": [result]},
    ]
    assert client.messages.count_tokens(messages=messages, **asking).input_tokens > 100
    return (
        client.messages.create(messages=messages, max_tokens=99, **asking)
        .content[0]
        .text
    )


def litellm_client():
    ranked = litellm.rerank("hosted_vllm/ranker", QUERY, DOCUMENTS, api_base=URL)
    assert [result["index"] for result in ranked.results] == [1, 0]
    ranked = litellm.rerank("huggingface/ranker", QUERY, DOCUMENTS, api_base=URL)
    assert [result["index"] for result in ranked.results] == [1, 0]
    address = {"api_base": f"{URL}/v1", "api_key": "unused"}
    vectors = litellm.embedding("hosted_vllm/embedder", DOCUMENTS, **address).data
    assert [len(entry["embedding"]) for entry in vectors] == [384, 384]
    return round_trip(
        lambda chat: litellm.completion(
            "hosted_vllm/chat", chat, tools=TOOLS, **address
        )
    )


def inference_client():
    embedder, ranker, chat = (
        InferenceClient(f"{URL}/models/{name}", token="unused")
        for name in ("embedder", "ranker", "chat")
    )
    assert embedder.feature_extraction(QUERY).shape == (384,)
    assert InferenceClient(f"{URL}/embed").feature_extraction(QUERY).shape == (1, 384)
    for client in (embedder, ranker):
        unrelated, related = client.sentence_similarity(QUERY, DOCUMENTS)
        assert related > unrelated
    tokens = chat.text_generation(
        "The capital of Norway is", max_new_tokens=3, stream=True
    )
    assert "Oslo" in "".join(tokens)
    return round_trip(lambda messages: chat.chat_completion(messages, tools=TOOLS))


for drive in (anthropic_client, litellm_client, inference_client):
    text = drive()
    print(f"{drive.__name__}: {text!r:.200}")
    assert "snow" in text
