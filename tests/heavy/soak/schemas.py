"""Harmful JSON schemas beside fair ones and plain streams, all to one model."""

import contextlib
import json
import random
import time

import requests

from tests.heavy.soak.saboteurs import Actor
from tests.support import schemas, tools
from tests.support.schemas import with_schema


def add_schema_model(root):
    tools.save(root / "structured")


class SchemaCaller(Actor):
    KINDS = ("fair_schema", "harmful_schema", "abandoned_schema")

    def __init__(self, server, seed):
        self.server = server
        self.random = random.Random(seed)

    def fair_schema(self):
        """Each schema is new, so a cache of them would grow."""
        low = self.random.randrange(10**9)
        number = {"type": "integer", "minimum": low, "maximum": low + 9}
        reply = self.ask(tools.COUNT | {"properties": {"n": number}})
        assert reply.ok, reply.text
        value = json.loads(reply.json()["text_output"])["n"]
        return "right, with a schema" if low <= value <= low + 9 else "wrong"

    def harmful_schema(self):
        reply = self.ask(self.random.choice(list(schemas.HARMFUL.values())))
        assert reply.status_code == 400, reply.text
        time.sleep(2)
        return "refused a harmful schema"

    def abandoned_schema(self):
        with contextlib.suppress(requests.Timeout):
            self.ask(self.random.choice(list(schemas.HARMFUL.values())), timeout=0.05)
        time.sleep(2)
        return "left a harmful schema"

    def ask(self, schema, timeout=60):
        time.sleep(self.random.uniform(0, 0.5))
        body = {"text_input": "a", "max_tokens": 2000, **with_schema(schema)}
        return self.generate("structured", timeout, **body)
