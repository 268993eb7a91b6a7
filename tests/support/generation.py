"""Generation inside the ranks of the `ranks` fixture."""

import os

import torch

from crossrank.engine import LLM
from crossrank.engine.exchange import exchange


def generate(group, folder, settings, prompts, options):
    with LLM(folder, group=group, **settings) as llm:
        return [output.token_ids for output in llm.generate(prompts, **options)]


def generate_with_logits(group, folder, settings, prompts, count):
    """Greedy tokens, the logits [count, vocabulary] behind each prompt's, and how many steps were replays."""
    with LLM(folder, group=group, **settings) as llm:
        runner, rows = in_ranks(llm, lambda group, core: core.runner), [[] for _ in prompts]
        compute = runner.forward

        def keep_logits(step):
            forward = compute(step)
            for chunk, row in zip([c for c in step.shares[0].chunks if c.samples], forward.logits, strict=True):
                rows[chunk.request.id].append(row.cpu() * runner.model.vocabulary.logit_scale)
            return forward

        runner.forward = keep_logits
        tokens = [output.token_ids for output in llm.generate(prompts, count, ignore_eos=True)]
        return tokens, torch.stack([torch.stack(logits) for logits in rows]), runner.replayer.num_replays


def in_ranks(llm, function):
    """Rank 0's `function(group, core)`, which all ranks call once they have heard of everything before it."""
    return llm.internals.client.ranks.call(function)


def stats(llm):
    return in_ranks(llm, lambda group, core: core.stats())


def pids(llm):
    return in_ranks(llm, lambda group, core: exchange(group, os.getpid()))


def run_ahead(llm):
    """On the CPU too, plan each step before the last one's tokens are known."""
    in_ranks(llm, lambda group, core: setattr(core, "runs_ahead", True))


def step(llm):
    """One step of an LLM that was given a group."""
    llm.internals.client.ranks._step()
