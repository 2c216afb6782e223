"""Does telling a model its schema help? Twenty model-written extraction tasks, greedy, on the simulator.

python -m tools.bench_schema_note MODEL...
"""

import json
import sys
from unittest.mock import patch

from pydantic import BaseModel, Field

from axllm import LLM


class Person(BaseModel):
    name: str = Field(description="The first name only")
    age: int = Field(description="In years")
    place: str = Field(description="The city where the person lives now")


class Order(BaseModel):
    item: str = Field(description="What is ordered")
    count: int = Field(description="How many are ordered")
    customer: str = Field(description="Who orders")


class Trip(BaseModel):
    start: str = Field(description="The city that the trip leaves from")
    end: str = Field(description="The city that the trip goes to")
    mode: str = Field(description="One of: train, bus, plane, car")


class Command(BaseModel):
    device: str = Field(description="The kind of device, in one word")
    area: str = Field(description="The room")
    state: str = Field(description="on or off")


TASKS = [
    (Person, "Maria Lopez, 34, moved from Lima to Madrid.", ["Maria", 34, "Madrid"]),
    (Person, "Tom Baker lives in Leeds and has just turned 61.", ["Tom", 61, "Leeds"]),
    (Person, "At 27, Aiko Mori works as a nurse in Osaka.", ["Aiko", 27, "Osaka"]),
    (Person, "Omar Said is a 45-year-old cook from Cairo.", ["Omar", 45, "Cairo"]),
    (Person, "Berlin is home to Lena Vogel, who is 19.", ["Lena", 19, "Berlin"]),
    (Order, "Please send 12 candles to Ruth.", ["candles", 12, "Ruth"]),
    (Order, "Ben wants three pizzas by 8.", ["pizzas", 3, "Ben"]),
    (Order, "Order 551: 4 chairs, for Priya.", ["chairs", 4, "Priya"]),
    (Order, "This is Carl. I need 20 stamps.", ["stamps", 20, "Carl"]),
    (Order, "Nina paid 30 dollars for 2 tickets.", ["tickets", 2, "Nina"]),
    (Trip, "I take the train from Paris to Lyon on Monday.", ["Paris", "Lyon", "train"]),
    (Trip, "We fly to Rome at 9, leaving from Oslo.", ["Oslo", "Rome", "plane"]),
    (Trip, "The bus leaves Boston at 7 and reaches Albany at 11.", ["Boston", "Albany", "bus"]),
    (Trip, "She is driving from Austin to Dallas tonight.", ["Austin", "Dallas", "car"]),
    (Trip, "One train ticket to Vienna from Prague, please.", ["Prague", "Vienna", "train"]),
    (Command, "Turn on the lamp in the kitchen.", ["lamp", "kitchen", "on"]),
    (Command, "Switch the bedroom fan off.", ["fan", "bedroom", "off"]),
    (Command, "It is cold in the office, so start the heater.", ["heater", "office", "on"]),
    (Command, "Stop the radio in the garage.", ["radio", "garage", "off"]),
    (Command, "I want the bathroom light on.", ["light", "bathroom", "on"]),
]


def score(llm):
    fields = replies = tokens = 0
    for kind in (Person, Order, Trip, Command):
        tasks = [task[1:] for task in TASKS if task[0] is kind]
        chats = [[{"role": "user", "content": f"Extract the details from this text: {text}"}] for text, _ in tasks]
        answers = llm.chat_many(chats, json_schema=kind, temperature=0, max_tokens=32)
        for (_, right), reply in zip(tasks, answers, strict=True):
            values = json.loads(reply.text).values() if reply.finish_reason == "stop" else ()
            hits = sum(str(value).lower() == str(wanted).lower() for value, wanted in zip(values, right, strict=False))
            fields += hits
            replies += hits == len(right)
            tokens += reply.usage.prompt_tokens
    count = len(TASKS)
    return f"{fields} of {3 * count} fields and {replies} of {count} replies right, {tokens // count} tokens a prompt"


def main():
    for model in sys.argv[1:]:
        with LLM(model, max_context=1023, parallel=5) as llm:
            print(model, "told:", score(llm), flush=True)
            with patch("axllm.api.requests.schema_note", return_value=""):
                print(model, "not told:", score(llm), flush=True)


if __name__ == "__main__":
    main()
