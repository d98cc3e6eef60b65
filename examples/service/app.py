"""Serves every `.onnx` file in the folder `MODELS`, from several workers, inside one GPU memory budget.

MODELS=/models WEB_CONCURRENCY=4 gunicorn app:app -k uvicorn_worker.UvicornWorker --preload
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, HTTPException

from vrambudget import InferenceSession, InputTooLargeError

LARGEST = {"batch_size": 8, "sequence_length": 128}

sessions: dict[str, InferenceSession] = {}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # This runs in each worker, after the fork. A model takes what it needs, and leaves the rest to the next.
    for path in sorted(Path(os.environ["MODELS"]).glob("*.onnx")):
        sessions[path.stem] = InferenceSession(path, dims=LARGEST)
    yield
    sessions.clear()


app = FastAPI(lifespan=lifespan)


@app.post("/embed/{model}")
def embed(model: str, tokens: list[list[int]]) -> list[list[float]]:
    """Return one vector for each row of token ids. FastAPI calls this on many threads, and the session queues them."""
    if model not in sessions:
        raise HTTPException(404, f"The models are {list(sessions)}")
    if (
        len({len(row) for row in tokens}) != 1
        or not tokens[0]
        or not all(0 <= t < 2**31 for row in tokens for t in row)
    ):
        raise HTTPException(422, "Send rows of token ids, all of one length")
    ids, session = np.array(tokens, np.int64), sessions[model]
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    try:
        states = session.run(None, {each.name: known[each.name] for each in session.get_inputs()})[0]
    except InputTooLargeError as error:
        raise HTTPException(413, str(error)) from None
    vectors: list[list[float]] = states.mean(axis=1).tolist()
    return vectors


@app.get("/status")
def status() -> dict[str, Any]:
    """Return what the worker that answers has planned."""
    plans = {name: plan for name, session in sessions.items() if (plan := session.plan)}
    return {
        "pid": os.getpid(),
        "models": {
            name: {"gpu_peak_bytes": plan.gpu_peak_bytes, "overhead_bytes": plan.overhead_bytes, "split": plan.is_split}
            for name, plan in plans.items()
        },
    }
