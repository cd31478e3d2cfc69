"""Sends the mixed load to a server with OpenAI's API, and times the streamed replies. It needs aiohttp.

    python benchmarks/http_load.py http://127.0.0.1:8000/v1 --vocabulary 49152 --requests 256 --clients 128

Prompts are ids, and the server must take `ignore_eos`. $MAMBA_RT_API_KEY is sent, if it is set.
"""

import argparse
import asyncio
import json
import os
import secrets
import sys
from collections.abc import Sequence

import aiohttp

from traffic import TOP_P, Job, Reply, mixed_load, summary

FIELDS = {"top_p": TOP_P, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


def serve(url: str, jobs: Sequence[Job], clients: int) -> list[Reply]:
    """Each client sends its next job when its last has ended."""
    return asyncio.run(_serve(url, jobs, clients))


async def _serve(url: str, jobs: Sequence[Job], clients: int) -> list[Reply]:
    key, waiting = os.environ.get("MAMBA_RT_API_KEY"), iter(jobs)
    headers = {"authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        async with session.get(f"{url}/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]

        async def client() -> list[Reply]:
            return [await _complete(session, url, model, job) for job in waiting]

        return [reply for own in await asyncio.gather(*(client() for _ in range(clients))) for reply in own]


async def _complete(session: aiohttp.ClientSession, url: str, model: str, job: Job) -> Reply:
    body = {"model": model, "prompt": job.prompt, "max_tokens": job.new_tokens, "seed": job.seed, **FIELDS}
    reply = Reply()
    async with session.post(f"{url}/completions", json=body) as response:
        if not response.ok:
            raise aiohttp.ClientError(await response.text())
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise aiohttp.ClientError(chunk["error"]["message"])
            if chunk["choices"]:
                reply.note(0)
            if chunk.get("usage"):
                reply.tokens = chunk["usage"]["completion_tokens"]
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="up to and with /v1")
    parser.add_argument("--vocabulary", type=int, default=256, help="prompts have ids below this")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    options = parser.parse_args()
    jobs = mixed_load(options.requests, options.vocabulary, secrets.randbits(32), options.shrink)  # none is cached
    try:
        print(summary(serve(options.url.rstrip("/"), jobs, options.clients)))
    except aiohttp.ClientError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
