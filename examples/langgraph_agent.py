"""An assistant that remembers, summarizes, is corrected, forgets and searches, as a LangGraph graph.

It needs MATERIALIZER_KAFKA and MATERIALIZER_REDIS, as `materializer dev` prints them, and the packages
langgraph, huggingface-hub, numpy, onnxruntime and tokenizers. The first run downloads a model of 90 MB.
"""

import os
import sys
import uuid
from datetime import timedelta
from typing import TypedDict

import numpy
from huggingface_hub import hf_hub_download
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from tokenizers import Padding, Tokenizer

from materializer import Forgotten, Memories
from materializer.langgraph import MaterializerStore

MODEL = "Xenova/all-MiniLM-L6-v2"
USER = ("users", "ada")
FACTS, SUMMARIES = (*USER, "facts"), (*USER, "summaries")


def load_model():
    """Returns a function from texts to vectors of 384 numbers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It has to be set before the import.
    import onnxruntime

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(texts):
        encoded = tokenizer.encode_batch(list(texts), padding=Padding())
        mask = numpy.array([each.attention_mask for each in encoded], numpy.int64)
        ids = numpy.array([each.ids for each in encoded], numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
        [tokens] = session.run(None, inputs)
        return ((tokens * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)).tolist()

    return embed


class Turn(TypedDict, total=False):
    action: str  # The node to run. In a real agent, a language model would choose it.
    key: str
    text: str
    reply: str


def remember(turn: Turn, runtime: Runtime) -> Turn:
    try:
        runtime.store.put(FACTS, turn["key"], {"text": turn["text"]})
    except Forgotten:
        return {"reply": f"refused, because {turn['key']} was forgotten"}
    return {"reply": turn["text"]}


def summarize(turn: Turn, runtime: Runtime) -> Turn:
    facts = runtime.store.search(FACTS, limit=100)
    text = " ".join(fact.value["text"] for fact in facts)
    runtime.store.write(SUMMARIES, "profile", {"text": text}, sources=facts, rebuild=True)
    return {"reply": text}


def correct(turn: Turn, runtime: Runtime) -> Turn:
    runtime.store.correct(FACTS, turn["key"], {"text": turn["text"]})
    return {"reply": turn["text"]}


def forget(turn: Turn, runtime: Runtime) -> Turn:
    receipt = runtime.store.forget(FACTS, turn["key"])
    receipt = runtime.store.memories.receipt(receipt.receipt_id, wait=timedelta(seconds=30))
    return {"reply": f"{turn['key']}, and {receipt.derived_count} derived; the receipt is {receipt.status}"}


def search(turn: Turn, runtime: Runtime) -> Turn:
    hits = runtime.store.search(USER, query=turn["text"])
    lines = [f"  {hit.score:5.2f} {hit.key}: {hit.value['text']}" for hit in hits]
    return {"reply": "\n".join([turn["text"], *lines])}


def build_graph(store):
    graph, nodes = StateGraph(Turn), [remember, summarize, correct, forget, search]
    for node in nodes:
        graph.add_node(node)
    graph.add_conditional_edges(START, lambda turn: turn["action"], [node.__name__ for node in nodes])
    return graph.compile(store=store)


CONVERSATION: list[Turn] = [
    {"action": "remember", "key": "home", "text": "Ada lives in Oslo."},
    {"action": "remember", "key": "health", "text": "Ada is allergic to peanuts."},
    {"action": "remember", "key": "work", "text": "Ada works as a pilot."},
    {"action": "summarize"},
    {"action": "search", "text": "Which city is her home?"},
    # The summary was built on the wrong fact, so it goes too.
    {"action": "correct", "key": "home", "text": "Ada lives in Lisbon."},
    {"action": "search", "text": "Which city is her home?"},
    {"action": "summarize"},
    {"action": "search", "text": "What food should she avoid?"},
    {"action": "forget", "key": "health"},
    # As a retried node would.
    {"action": "remember", "key": "health", "text": "Ada is allergic to peanuts."},
    {"action": "search", "text": "What food should she avoid?"},
]


def main():
    kafka, redis = os.environ.get("MATERIALIZER_KAFKA"), os.environ.get("MATERIALIZER_REDIS")
    if not (kafka and redis):
        sys.exit("Set MATERIALIZER_KAFKA and MATERIALIZER_REDIS. `materializer dev` starts both.")
    # A new tenant each time, because a forget outlasts the run.
    with Memories(f"example-{uuid.uuid4().hex[:8]}", kafka=kafka, redis=redis) as memories:
        store = MaterializerStore(memories, index={"dims": 384, "embed": load_model(), "fields": ["text"]})
        graph = build_graph(store)
        for turn in CONVERSATION:
            print(f"{turn['action']}: {graph.invoke(turn)['reply']}")


if __name__ == "__main__":
    main()
