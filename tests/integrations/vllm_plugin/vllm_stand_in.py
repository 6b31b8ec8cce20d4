"""In place of `vllm serve`, for the serving benchmark: the same routes, with no model behind them.

python vllm_stand_in.py FAULT ARGUMENT... --port=PORT
"""

import json
import os
import sys

from aiohttp import web

FAULT = sys.argv[1]
names = {"base", *(word.partition("=")[0] for word in sys.argv if word.startswith("a"))}
resets = []


async def chat(request):
    body = await request.json()
    if body["model"] not in names:
        raise web.HTTPNotFound
    await (stream := web.StreamResponse()).prepare(request)
    count = body["max_completion_tokens"] - (FAULT == "short")
    for content in (None, "t1", " t2" * (count - 1)):
        chunk = json.dumps({"choices": [{"delta": {"content": content}}]})
        await stream.write(f"data: {chunk}\n\n".encode())
    await stream.write(b"data: [DONE]\n\n")
    return stream


async def complete(request):
    count = (await request.json())["max_tokens"]
    scores = {"tokens": ["token_id:5"] * count, "token_logprobs": [-1.0] * count}
    return web.json_response({"choices": [{"logprobs": scores}]})


async def load_or_unload(request):
    name = (await request.json())["lora_name"]
    (names.remove if "unload" in request.path else names.add)(name)
    return web.Response()


async def probe(request):
    is_compiling = FAULT == "keeps compiling" or (FAULT == "compiles" and len(resets) < 3)
    compiled = [["a_kernel", 900]] if is_compiling else []
    return web.json_response({"results": [{"calls": [], "compiled": compiled, "memory_mib": {}}]})


async def reset(request):
    resets.append(request)
    return web.json_response({"success": len(resets) > 1})


async def metrics(request):
    return web.Response(text='vllm:prefix_cache_hits_total{engine="0"} 96.0\n')


def announce(_):
    taken = "4 linear layers" if os.environ["SEGMENT_GEMM_VLLM"] == "1" and FAULT != "off" else ""
    print(f"[a.py] segment_gemm took over: {taken}\nApplication startup complete", flush=True)


if FAULT == "crash":
    raise MemoryError("there is no room")
app = web.Application()
app.add_routes([web.post("/v1/chat/completions", chat), web.post("/v1/completions", complete)])
app.add_routes([web.post("/collective_rpc", probe), web.get("/metrics", metrics)])
app.add_routes([web.post("/reset_prefix_cache", reset)])
app.add_routes([web.post(f"/v1/{un}load_lora_adapter", load_or_unload) for un in ("", "un")])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[-1].removeprefix("--port=")), print=announce)
