"""Generation inside the ranks of the `ranks` fixture."""

import torch

from crossrank.engine import LLM


def generate(group, folder, settings, prompts, options):
    with LLM(folder, group=group, **settings) as llm:
        return [output.token_ids for output in llm.generate(prompts, **options)]


def generate_with_logits(group, folder, settings, prompts, count):
    """Greedy tokens, the logits [count, vocabulary] behind each prompt's, and how many steps were replays."""
    with LLM(folder, group=group, **settings) as llm:
        worker = llm.internals.ranks._state["worker"]
        compute, rows = worker.runner.logits, [[] for _ in prompts]

        def keep_logits(step, sampling):
            logits, inputs = compute(step, sampling)
            for chunk, row in zip([chunk for chunk in step.chunks[0] if chunk.samples], logits, strict=True):
                rows[chunk.request.index].append(row.cpu() * worker.runner.model.vocabulary.logit_scale)
            return logits, inputs

        worker.runner.logits = keep_logits
        tokens = [output.token_ids for output in llm.generate(prompts, count, ignore_eos=True)]
        return tokens, torch.stack([torch.stack(logits) for logits in rows]), worker.runner.replayer.num_replays
