"""The engine's own loop, tasks and speculator around the scheduler, with a fake runner in place of the device."""

import pytest

from tests.runtime.schedule.fake_runner import FakeRunner, RetryableError, next_token
from tests.runtime.toy import CONTEXT, Sample, toy_manifest
from tests.runtime.toy_drafter import always_drafting, manifest_with_drafter
from tomlm.runtime.engine.loop import Loop
from tomlm.runtime.engine.tasks import ProbeTask, RequestTask
from tomlm.runtime.speculation.host_speculator import HostSpeculator
from tomlm.runtime.speculation.round_speculator import RoundSpeculator

LAYOUTS = [("paged",), ("contiguous",), ("ring",), ("state",), ("paged", "ring"), ("contiguous", "ring", "state")]


class Rig:
    def __init__(self, layouts, pages, threshold=None, drafter=None, store=None, context=CONTEXT, buckets=None):
        manifest = toy_manifest(layouts, slots=2, threshold=threshold, context=context, rollback=5 if drafter else 0)
        if buckets:
            manifest = manifest.model_copy(update={"buckets": buckets})
        if drafter in ("sequential", "block"):
            manifest = manifest_with_drafter(manifest, block_slots=5 * (drafter == "block"))
            speculator = always_drafting(RoundSpeculator(manifest))
        else:
            speculator = drafter and HostSpeculator(drafter, manifest)
        self.runner = FakeRunner(manifest, pages)
        self.loop = Loop(self.runner, speculator, store)
        self.tasks, self.samples, self.probes = [], [], []

    def request(self, request):
        samples = [Sample() for _ in range(request.n)]
        self.samples += [(request, sample) for sample in samples]
        self.add(RequestTask(request, lambda update: samples[update.sample].updates.append(update), seed=0))
        return samples

    def probe(self, probe):
        self.add(ProbeTask(probe))
        self.probes.append((probe, self.tasks[-1].future))

    def add(self, task):
        self.tasks.append(task)
        self.loop.add(task)

    def turn(self):
        try:
            self.loop.turn()
            if self.loop.is_idle:
                self.loop.finish_offload()
        except RetryableError as error:
            self.loop.recover(error)
        self.loop.scheduler.check()

    def drain(self):
        for _ in range(5000):
            if self.loop.is_idle:
                return
            self.turn()
        pytest.fail("The scheduler makes no progress.")

    def answer(self, request):
        (sample,) = self.request(request)
        self.drain()
        return sample

    @property
    def computed_tokens(self):
        return sum(len(chunk.tokens) * step.burst for step in self.runner.steps for chunk in step.chunks)

    def check_samples(self):
        for request, sample in self.samples:
            text, start = [*request.prompt_ids, *sample.ids], len(request.prompt_ids)
            assert sample.ids == [next_token(text[:stop]) for stop in range(start, len(text))]
            assert sample.last.finish_reason != "length" or len(sample.ids) == request.max_new_tokens
