"""A small server with the endpoints of `vllm serve`. It runs a real model behind a prefix cache, by its own code."""

import base64
import copy
import io
import json
import socket
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

BLOCK = 8


class Refusal(Exception):
    def __init__(self, status, message, kind="BadRequestError"):
        self.status, self.body = status, {"error": {"message": message, "type": kind}}


class StandIn:
    """Its options are the server's flags. `before` is called with each request's path and body, and may wait or raise.

    Attributes:
        ignores: Paths and remote methods that answer as usual and do nothing.
        asked: The path and body of each request.
        hits: For each completion, the prompt tokens that were in the cache.
    """

    def __init__(self, folder, *, dev_mode=True, lora_updating=True, max_lora_rank=8, **flags):
        self.name, self.dev_mode, self.lora_updating, self.max_lora_rank = (
            folder,
            dev_mode,
            lora_updating,
            max_lora_rank,
        )
        self.flags = {"logprobs_mode": "processed_logprobs", "max_model_len": 1024, "dtype": "float32", **flags}
        self._on_disk = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.flags["dtype"])
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.before, self.ignores, self.asked, self.hits, self.loaded = lambda path, body: None, set(), [], [], []
        self._engine, self._port, self._http = threading.Lock(), 0, None
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def start(self):
        """With the weights that it began with, on the port that it had."""
        with self._engine:
            self.model, self.label, self.adapters, self._cache = copy.deepcopy(self._on_disk), "default", {}, {}
            self._path = self.name
            self._patching = None  # What `/init_weight_transfer_engine` was given.
            self._host_copy = None
            self._is_updating = False
        self._http = _Listener(("127.0.0.1", self._port), _Handler)
        self._http.stand_in, self._http.connections, self._port = self, set(), self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        if http := self._http:
            self._http = None
            http.shutdown()
            http.server_close()
            for connection in list(http.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def bodies(self, path):
        return [body for asked, body in self.asked if asked == path]

    @property
    def reloads(self):
        """The folder of each load of whole weights."""
        return [body["kwargs"]["weights_path"] for body in self.bodies("/collective_rpc") if "kwargs" in body]

    @property
    def samples(self):
        """The completion requests, without the probe's."""
        return [body for body in self.bodies("/v1/completions") if "logprob_token_ids" not in body]

    def answer(self, path, body, key):
        self.asked.append((path, body))
        self.before(path, body)
        is_on = self.lora_updating if "lora" in path else path.startswith("/v1/") or self.dev_mode
        handler = getattr(self, "_" + path.rpartition("/")[2], None) if is_on else None
        if handler is None:
            raise Refusal(404, "Not Found", "Not Found")
        if path.startswith("/v1/") and self.flags.get("api_key") and key != f"Bearer {self.flags['api_key']}":
            raise Refusal(401, "Unauthorized")
        with self._engine, torch.no_grad():
            return {"success": True} if path in self.ignores else handler(**body) or {"success": True}

    def _models(self):
        return {
            "data": [{"id": self.name, "root": self.name}, *({"id": n, "parent": self.name} for n in self.adapters)]
        }

    def _server_info(self):
        model = {"quantization": None, **self.flags, "dtype": f"torch.{self.flags['dtype']}"}
        lora = {"max_lora_rank": self.max_lora_rank} if self.max_lora_rank else None
        config = {"model_config": model, "cache_config": {"block_size": BLOCK}, "lora_config": lora}
        return {"vllm_config": config | {"weight_transfer_config": self.flags.get("weight_transfer_config")}}

    def _weight_info(self):
        return {"weight_version": self.label}

    def _update_weight_version(self, new_version):
        self.label = new_version

    def _reset_prefix_cache(self):
        self._cache.clear()

    def _collective_rpc(self, method, kwargs=None):
        """Like vLLM, it leaves the cache alone, and has no weights after a load that failed."""
        if method == "get_model_inspection":
            size, width = self._on_disk.get_input_embeddings().weight.shape
            return {"results": [f"VocabParallelEmbedding(embedding_dim={width}, org_vocab_size={size}, tp_size=1)"]}
        if method not in self.ignores:
            model, self.model = self.model or copy.deepcopy(self._on_disk), None
            self._path = kwargs["weights_path"]
            self.loaded.append(self._read_model())
            assert not model.load_state_dict(self.loaded[-1], strict=False).unexpected_keys
            self.model = model

    def _read_model(self):
        index = Path(self._path, "model.safetensors.index.json")
        files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else ["model.safetensors"]
        return {name: tensor for file in files for name, tensor in self._read(self._path, file).items()}

    def _init_weight_transfer_engine(self, init_info):
        """These four endpoints follow the rules of vLLM's `sparse_disk`."""
        assert self.flags["weight_transfer_config"]
        if self._patching and self._patching["base_version"] != init_info["base_version"]:
            raise ValueError("this server started from another version")
        self._patching = init_info
        self._host_copy = None

    def _start_weight_update(self):
        assert not self._is_updating
        self._is_updating = True

    def _update_weights(self, update_info):
        assert self._is_updating
        version, weights = self._host_copy or (self._patching["base_version"], self._read_model())
        assert version <= update_info["version"]
        for number in range(version + 1, update_info["version"] + 1):
            weights = _patched(weights, Path(self._patching["patch_dir"], f"patch-{number:012d}.safetensors"))
        self._host_copy = (update_info["version"], weights)
        self.loaded.append(weights)
        self.model.load_state_dict(weights, strict=False)

    def _finish_weight_update(self):
        assert self._is_updating
        self._is_updating = False

    def _load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refusal(400, f"The lora adapter '{lora_name}' has already been loaded.")
        self.loaded.append(weights := self._read(lora_path, "adapter_model.safetensors"))
        config, model = json.loads(Path(lora_path, "adapter_config.json").read_text()), copy.deepcopy(self.model)
        assert not config["modules_to_save"]
        for name in (name for name in weights if "lora_A" in name):
            update = weights[name.replace("lora_A", "lora_B")] @ weights[name] * config["lora_alpha"] / config["r"]
            model.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", "")).add_(update)
        self.adapters[lora_name] = model

    def _unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def _read(self, folder, name):
        if not Path(folder, name).exists():
            raise (
                Refusal(404, f"No weights found for {folder}", "NotFoundError") if "adapter" in name else OSError(name)
            )
        return {name: tensor.clone() for name, tensor in load_file(Path(folder, name)).items()}

    def _prefill(self, name, model, prompt):
        """Block by block, so that a hit and a miss round alike."""
        cache, hit = transformers.DynamicCache(), 0
        for end in range(BLOCK, len(prompt), BLOCK):
            if (key := (name, *prompt[:end])) in self._cache:
                cache, hit = self._cache[key], end
            else:
                self._cache[key] = cache = copy.deepcopy(cache)
                model(torch.tensor([prompt[end - BLOCK : end]]), past_key_values=cache)
        self.hits.append(hit)
        return copy.deepcopy(cache), prompt[cache.get_seq_length() :]

    def _completions(self, model, prompt, max_tokens, seed, stop=(), stop_token_ids=(), ignore_eos=False, **asked):
        if model not in (self.name, *self.adapters):
            raise Refusal(404, f"The model `{model}` does not exist.", "NotFoundError")
        if len(prompt) + max_tokens > self.flags["max_model_len"]:
            raise Refusal(400, f"This model's maximum context length is {self.flags['max_model_len']} tokens.")
        if len(stop) > 4:
            raise Refusal(400, "List should have at most 4 items")
        network = self.adapters.get(model, self.model)
        settings = network.generation_config.to_diff_dict() | asked
        ends = {
            *stop_token_ids,
            *self.flags.get("stop_token_ids", ()),
            *[self._tokenizer.eos_token_id] * (not ignore_eos),
        }
        (cache, unread), generator = self._prefill(model, network, prompt), torch.Generator().manual_seed(seed)
        ids, tables, reason = [], [], "length"
        while len(ids) < max_tokens and reason == "length":
            logits = network(torch.tensor([unread]), past_key_values=cache).logits[0, -1].float()
            processed = _processed(logits, torch.tensor([prompt + ids]), settings).log_softmax(-1)
            is_greedy = settings.get("temperature") == 0
            unread = [
                int(processed.argmax() if is_greedy else torch.multinomial(processed.exp(), 1, generator=generator))
            ]
            ids += unread
            tables.append(processed if self.flags["logprobs_mode"] == "processed_logprobs" else logits.log_softmax(-1))
            text = self._tokenizer.decode(ids, skip_special_tokens=asked.get("skip_special_tokens", True))
            reason = "stop" if ids[-1] in ends or any(each in text for each in stop) else reason
        named = asked.get("logprob_token_ids", ())
        logprobs = {
            "token_logprobs": [float(table[token]) for table, token in zip(tables, ids, strict=True)],
            "top_logprobs": [{f"token_id:{token}": float(table[token]) for token in named} for table in tables],
        }
        spans = [{"version": self.label, "start": 0, "end": len(ids)}]
        choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": reason, "weight_versions": spans}
        choice["routed_experts"] = None
        if self.flags.get("enable_return_routed_experts"):
            experts = _routed_experts(network, prompt + ids[:-1])
            choice["routed_experts"] = _as_base64(experts[asked.get("routed_experts_prompt_start", 0) :])
        return {"choices": [choice]}


def _patched(weights, file):
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    with safe_open(file, "pt") as patch:
        assert patch.metadata()["format"] == "sparse_disk/1"
        read = Counter()
        for entry in json.loads(patch.metadata()["patches"]):
            group = entry["group"]
            span = slice(read[group], read[group] + entry["count"])
            read[group] += entry["count"]
            tensor = weights[entry["name"]]
            assert list(tensor.shape) == entry["shape"]
            tensor.view(-1)[patch.get_tensor(f"{group}.indices")[span]] = patch.get_tensor(f"{group}.values")[span]
    return weights


def _routed_experts(model, ids):
    """Return the experts of a Qwen3-MoE, (positions, layers, k). As in vLLM, a dense layer has zeros."""
    experts = np.zeros((len(ids), len(model.model.layers), model.config.num_experts_per_tok), np.uint8)
    logits = iter(model(torch.tensor([ids]), output_router_logits=True).router_logits)
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            experts[:, index] = next(logits).topk(experts.shape[2]).indices.numpy()
    return experts


def _as_base64(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def _processed(logits, history, settings):
    steps = [
        ("repetition_penalty", 1, transformers.RepetitionPenaltyLogitsProcessor),
        ("temperature", 1, transformers.TemperatureLogitsWarper),
        ("min_p", 0, transformers.MinPLogitsWarper),
        ("top_k", 0, transformers.TopKLogitsWarper),
        ("top_p", 1, transformers.TopPLogitsWarper),
    ]
    for name, off, step in steps:
        if settings.get(name) not in (None, 0, off):
            logits = step(settings[name])(history, logits[None])[0]
    return logits


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def process_request(self, request, client_address):
        """Note a connection as it is accepted, so that `stop` also cuts one whose first request has not been read."""
        self.connections.add(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """A client that gave up, or a `stop`."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    has_crashed = False

    def do_POST(self):
        if self.has_crashed:  # After an exception, vLLM drops the connection, and a client may notice only now.
            self.close_connection = True
            return
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            path, key = self.path.partition("?")[0], self.headers.get("Authorization")
            status, reply = 200, self.server.stand_in.answer(path, body, key)
        except Refusal as refusal:
            status, reply = refusal.status, refusal.body
        except Exception as error:
            status, reply = 500, {"error": {"message": repr(error)}}
            self.has_crashed = path != "/v1/completions"
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass
