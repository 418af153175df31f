"""Each framework gets a structured answer and makes a tool call.

It runs in the frameworks' own environment. Its argument is the server's address. A
model this small does not choose a tool by itself, so the calls are required.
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
from llama_index.core.tools import FunctionTool
from llama_index.llms.openai_like import OpenAILike

os.environ.update(OPENAI_BASE_URL=sys.argv[1], OPENAI_API_KEY="unused")
agents.set_tracing_disabled(True)
MODEL, FACT = "chat", "Oslo is a city in Norway. Describe it."
QUESTION, called = "What is the weather in Oslo?", []


class Place(pydantic.BaseModel):
    """A city and its country."""

    city: Literal["Oslo", "Lima"]
    country: Literal["Norway", "Peru"]


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Gives the weather in a city."""
    called.append(city)
    return f"It is snowing in {city}."


def langchain():
    chat, bound = ChatOpenAI(model=MODEL), tool(weather)
    for method in ("json_schema", "function_calling"):
        yield chat.with_structured_output(Place, method=method).invoke(FACT)
    calling = chat.bind_tools(
        [bound], tool_choice="required", parallel_tool_calls=False
    )
    first, *rest = calling.stream(QUESTION)
    answer = sum(rest, first)
    results = [bound.invoke(call) for call in answer.tool_calls]
    yield chat.invoke([HumanMessage(QUESTION), answer, *results]).text


def llama_index():
    # These two flags only tell the library that an unknown name is a chat model.
    flags = {"is_chat_model": True, "is_function_calling_model": True}
    chat = OpenAILike(model=MODEL, api_base=sys.argv[1], **flags)
    yield chat.structured_predict(Place, PromptTemplate(FACT))
    offered = [FunctionTool.from_defaults(weather)]
    yield chat.predict_and_call(offered, QUESTION, tool_required=True).response


def pydantic_ai_agent():
    name = f"openai-responses:{MODEL}"
    for wanted in (Place, pydantic_ai.NativeOutput(Place)):
        yield pydantic_ai.Agent(name, output_type=wanted).run_sync(FACT).output
    yield pydantic_ai.Agent(name, output_type=weather).run_sync(QUESTION).output


def agents_sdk():
    async def run():
        describer = agents.Agent("describer", model=MODEL, output_type=Place)
        required = agents.ModelSettings(
            tool_choice="required", parallel_tool_calls=False
        )
        offered = [agents.function_tool(weather)]
        agent = agents.Agent(
            "forecaster", model=MODEL, tools=offered, model_settings=required
        )
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in streamed.stream_events()]
        return (
            await agents.Runner.run(describer, FACT)
        ).final_output, streamed.final_output

    return asyncio.run(run())


for framework in (langchain, llama_index, pydantic_ai_agent, agents_sdk):
    called.clear()
    *places, text = framework()
    print(f"{framework.__name__}: {places}; called for {called}; {text!r:.80}")
    assert {type(place) for place in places} == {Place} and called and text
