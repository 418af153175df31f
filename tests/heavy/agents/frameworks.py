"""Each framework gets a structured answer, and takes a tool through a round trip.

It runs in the frameworks' own environment. Its argument is the server's address. The
model chooses the tool by itself, and must then tell what only the tool knew.
"""

import asyncio
import os
import sys
from typing import Literal

import agents
import pydantic
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from llama_index.core import PromptTemplate
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai_like import OpenAILike

BASE = f"{sys.argv[1]}/v1"
os.environ.update(OPENAI_BASE_URL=BASE, OPENAI_API_KEY="unused")
agents.set_tracing_disabled(True)
MODEL = "chat"
FACT = "Oslo is a city in Norway. Describe it."
QUESTION = "What is the weather in Oslo?"
called = []


class Place(pydantic.BaseModel):
    """A city and its country."""

    city: Literal["Oslo", "Lima"]
    country: Literal["Norway", "Peru"]


def weather(city: str) -> str:
    """Gives the weather in a city."""
    called.append(city)
    return f"It is snowing in {city}."


def langchain():
    chat = ChatOpenAI(model=MODEL)
    bound = tool(weather)
    for method in ("json_schema", "function_calling"):
        yield chat.with_structured_output(Place, method=method).invoke(FACT)
    calling = chat.bind_tools([bound])
    first, *rest = calling.stream(QUESTION)
    answer = sum(rest, first)
    results = [bound.invoke(call) for call in answer.tool_calls]
    yield calling.invoke([HumanMessage(QUESTION), answer, *results]).text


def llama_index():
    async def run():
        return await FunctionAgent(tools=[weather], llm=chat).run(QUESTION)

    # These two flags only tell the library that an unknown name is a chat model.
    flags = {"is_chat_model": True, "is_function_calling_model": True}
    chat = OpenAILike(model=MODEL, api_base=BASE, **flags)
    yield chat.structured_predict(Place, PromptTemplate(FACT))
    yield str(asyncio.run(run()))


def pydantic_ai_agent():
    name = f"openai-responses:{MODEL}"
    for wanted in (Place, pydantic_ai.NativeOutput(Place)):
        yield pydantic_ai.Agent(name, output_type=wanted).run_sync(FACT).output
    yield pydantic_ai.Agent(name, tools=[weather]).run_sync(QUESTION).output


def agents_sdk():
    async def run():
        describer = agents.Agent("describer", model=MODEL, output_type=Place)
        place = await agents.Runner.run(describer, FACT)
        offered = [agents.function_tool(weather)]
        agent = agents.Agent("forecaster", model=MODEL, tools=offered)
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in streamed.stream_events()]
        return place.final_output, streamed.final_output

    return asyncio.run(run())


for framework in (langchain, llama_index, pydantic_ai_agent, agents_sdk):
    called.clear()
    *places, text = framework()
    print(f"{framework.__name__}: {places}; called for {called}; {text!r:.200}")
    assert {type(place) for place in places} == {Place}
    assert set(called) == {"Oslo"} and "snow" in text
