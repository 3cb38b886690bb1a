"""Each engine behind one method, `rate(workload)`: tokens a second, on random token ids."""

import dataclasses
import functools
import itertools
import time
from pathlib import Path
from typing import Any

import lazy_loader
import numpy as np
from numpy.typing import NDArray

import tomlm
from tomlm.core.kernels.cpu.cores import thread_count
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions

# Only the comparisons with these engines need them.
lc, ov, genai = (lazy_loader.load(name) for name in ("llama_cpp", "openvino", "openvino_genai"))


@dataclasses.dataclass(frozen=True)
class Workload:
    """Prefill if there are no `steps`, and else that many decode steps after the prompts."""

    sequences: int
    prompt: int
    steps: int = 0


def random_ids(*shape: int) -> NDArray[np.int64]:
    return np.random.default_rng().integers(10, 30_000, shape)


class Tomlm:
    """Through the public API, so the scheduler, the sampler and the detokeniser are timed too."""

    def __init__(self, model: str | Path, format: str, **options: Any) -> None:
        frontend = Frontend.open(model, LoadOptions.parse(quantize=None if format == "bf16" else format, **options))
        self.model = tomlm.Model(frontend)
        self.weight_bytes = frontend.manifest.weight_bytes
        self._prompts: dict[Workload, list[list[int]]] = {}

    def rate(self, workload: Workload) -> float:
        prompts = random_ids(workload.sequences, workload.prompt).tolist()
        if not workload.steps:
            start = time.perf_counter()
            (done,) = self.model.generate(prompts, max_new_tokens=1, temperature=0)
            assert done.timings.cached_tokens == 0
            return workload.prompt / (time.perf_counter() - start)
        # Prefill is not timed here, so it may as well come from the prefix cache.
        prompts = self._prompts.setdefault(workload, prompts)
        batch = self.model.generate(prompts, max_new_tokens=workload.steps + 1, temperature=0, ignore_eos=True)
        start = min(done.timings.first_token_seconds for done in batch)
        return workload.sequences * workload.steps / (max(done.timings.total_seconds for done in batch) - start)

    def close(self) -> None:
        self.model.close()


class LlamaCpp:
    """Bare `llama_decode` calls, with no sampling. It has two kinds of attention, and gets whichever is faster."""

    def __init__(self, file: Path) -> None:
        lc.llama_log_set(_silent_log(), None)
        self._model = lc.llama_model_load_from_file(bytes(file), lc.llama_model_default_params())
        self.weight_bytes = lc.llama_model_size(self._model)
        self._batch = lc.llama_batch_init(8192, 0, 1)
        self._contexts: dict[Workload, Any] = {}

    def rate(self, workload: Workload) -> float:
        if workload in self._contexts:
            return self._time(self._contexts[workload], workload)
        contexts = [self._open(workload, flash) for flash in (0, 1)]
        rates = [self._time(context, workload) for context in contexts]
        self._contexts[workload] = contexts.pop(rates.index(max(rates)))
        lc.llama_free(contexts[0])
        return max(rates)

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        context = self._open(Workload(1, len(ids)), flash=0)
        self._feed(context, np.array([ids]), 0, every_logit=True)
        vocab = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(self._model))
        logits = np.ctypeslib.as_array(lc.llama_get_logits(context), (len(ids), vocab)).copy()
        lc.llama_free(context)
        return logits

    def close(self) -> None:
        for context in self._contexts.values():
            lc.llama_free(context)
        lc.llama_batch_free(self._batch)
        lc.llama_model_free(self._model)

    def _open(self, workload: Workload, flash: int) -> Any:
        params = lc.llama_context_default_params()
        params.n_ctx = workload.sequences * (workload.prompt + 256)
        params.n_batch, params.n_seq_max, params.flash_attn_type = 8192, workload.sequences, flash
        params.n_threads = params.n_threads_batch = thread_count()
        context = lc.llama_init_from_model(self._model, params)
        if workload.steps:
            self._feed(context, random_ids(workload.sequences, workload.prompt), 0)
        return context

    def _time(self, context: Any, workload: Workload) -> float:
        sequences, prompt, steps = dataclasses.astuple(workload)
        lc.llama_memory_seq_rm(lc.llama_get_memory(context), -1, prompt if steps else 0, -1)
        if not steps:
            return sequences * prompt / self._feed(context, random_ids(sequences, prompt), 0)
        seconds = sum(self._feed(context, random_ids(sequences, 1), prompt + step) for step in range(steps))
        return sequences * steps / seconds

    def _feed(self, context: Any, ids: NDArray[np.int64], start: int, every_logit: bool = False) -> float:
        batch = self._batch
        batch.n_tokens = ids.size
        for row, ((sequence, offset), token) in enumerate(np.ndenumerate(ids)):
            batch.token[row], batch.pos[row] = token, start + offset
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = every_logit or offset == ids.shape[1] - 1
        began = time.perf_counter()
        if lc.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        lc.llama_synchronize(context)
        return time.perf_counter() - began


class OpenVino:
    """OpenVINO GenAI's continuous batching, timed a step at a time. It reads llama.cpp's files, except for BF16."""

    def __init__(self, file: Path) -> None:
        self._folder = file.with_suffix(".openvino")
        self._threads = {"INFERENCE_NUM_THREADS": thread_count()}
        self._scheduler = genai.SchedulerConfig()
        self._scheduler.cache_size, self._scheduler.max_num_batched_tokens = 1, 512
        if not self._folder.exists():
            self._convert(file)
        self.weight_bytes = (self._folder / "openvino_model.bin").stat().st_size
        self._request_ids = itertools.count()

    def rate(self, workload: Workload) -> float:
        sequences, prompt, steps = dataclasses.astuple(workload)
        pipeline = self._pipeline
        config = genai.GenerationConfig(max_new_tokens=steps + 1, eos_token_id=0, ignore_eos=True)
        prompts = [ov.Tensor(random_ids(1, prompt)) for _ in range(sequences)]
        requests = [pipeline.add_request(next(self._request_ids), ids, config) for ids in prompts]
        start = time.perf_counter()
        while not all(request.can_read() for request in requests):
            pipeline.step()
        prefilled = time.perf_counter()
        for _ in range(steps):
            assert pipeline.has_non_finished_requests()
            pipeline.step()
        assert not pipeline.has_non_finished_requests()
        return sequences * (steps / (time.perf_counter() - prefilled) if steps else prompt / (prefilled - start))

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        """From the bare network, since a pipeline gives only the tokens that it chooses."""
        tokens = np.array([ids], np.int64)
        inputs = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self._network.create_infer_request().infer(inputs)["logits"][0]

    def close(self) -> None:
        vars(self).clear()

    @functools.cached_property
    def _pipeline(self) -> Any:
        return genai.ContinuousBatchingPipeline(self._folder, self._scheduler, "CPU", self._threads)

    @functools.cached_property
    def _network(self) -> Any:
        return ov.Core().compile_model(self._folder / "openvino_model.xml", "CPU", self._threads)

    def _convert(self, file: Path) -> None:
        """OpenVINO saves its own form of a GGUF file beside that file, so it is given a link in a new folder."""
        partial = file.with_suffix(".converting")
        partial.mkdir(exist_ok=True)
        link = partial / file.name
        link.unlink(missing_ok=True)
        link.hardlink_to(file)
        genai.ContinuousBatchingPipeline(link, self._scheduler, "CPU", self._threads | {"enable_save_ov_model": True})
        partial.rename(self._folder)


class Transformers:
    """Bare forward calls, in bfloat16 unless they must be `exact` or torch would have to emulate it."""

    def __init__(self, checkpoint: Path, exact: bool = False) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(thread_count())
        torch.set_grad_enabled(False)
        self._tensor = torch.tensor
        dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") and not exact else torch.float32
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, use_kernels=False)
        self.weight_bytes = self._model.get_memory_footprint()

    def rate(self, workload: Workload) -> float:
        sequences, prompt, steps = dataclasses.astuple(workload)
        start = time.perf_counter()
        cache = self._model(self._tensor(random_ids(sequences, prompt)), logits_to_keep=1).cache
        prefilled = time.perf_counter()
        if not steps:
            return sequences * prompt / (prefilled - start)
        for _ in range(steps):
            self._model(self._tensor(random_ids(sequences, 1)), cache=cache)
        return sequences * steps / (time.perf_counter() - prefilled)

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        return self._model(self._tensor([ids])).logits[0].numpy()

    def close(self) -> None:
        del self._model


GGUF_PEERS = {"llama.cpp": LlamaCpp, "OpenVINO": OpenVino}


def gguf_readers(format: str, peers: list[str]) -> list[str]:
    """Those of the peers that are run on a GGUF file of this format."""
    return [name for name in peers if name == "llama.cpp" or (name == "OpenVINO" and format in ("int8", "int4"))]


@functools.cache
def _silent_log() -> Any:
    """llama.cpp keeps only a pointer to its log's callback, so the cache keeps this alive."""
    return lc.llama_log_callback(lambda level, text, user: None)
