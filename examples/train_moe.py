"""Trains a small mixture-of-experts language model under DDP or FSDP2, and resumes it on another number of ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_moe.py checkpoint    # steps 0 to 9
    torchrun --standalone --nproc-per-node 3 examples/train_moe.py checkpoint    # steps 10 to 19

Every step has the same batch whatever the number of ranks, so the losses are those of one process.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import crossrank as cr

VOCABULARY, HIDDEN, WIDTH, NUM_EXPERTS, TOP_K, NUM_LAYERS, BATCH = 64, 32, 48, 7, 2, 2, 240


class Model(nn.Module):
    def __init__(self, ep: cr.ExpertParallel) -> None:
        super().__init__()
        # Every rank draws the same weights here, and keeps its own experts.
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        self.norms, self.layers = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(NUM_LAYERS)), nn.ModuleList()
        for _ in range(NUM_LAYERS):
            shapes = (NUM_EXPERTS, HIDDEN), (NUM_EXPERTS, 2 * WIDTH, HIDDEN), (NUM_EXPERTS, HIDDEN, WIDTH)
            gate, w13, w2 = (torch.randn(shape) / 8 for shape in shapes)
            mine = list(ep.local_experts)
            self.layers.append(cr.ExpertParallelMoE(ep, gate, w13[mine], w2[mine], renormalize=True))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + layer(norm(x))
        return self.head(x)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("checkpoint", type=Path, help="a folder, from which training resumes if it holds a checkpoint")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--fsdp", action="store_true", help="shard the other parameters, instead of replicating them")
options = parser.parse_args()

dist.init_process_group("crossrank")
with cr.init() as group:
    if BATCH % group.size:
        parser.error(f"the ranks must divide the batch of {BATCH} evenly")
    ep = cr.ExpertParallel(
        group, num_experts=NUM_EXPERTS, hidden=HIDDEN, top_k=TOP_K, max_tokens=None, mode="high_throughput",
        dtype=torch.float32,
    )  # fmt: skip
    model: nn.Module = Model(ep).to(group.device)
    experts = cr.ep.prepare_data_parallel(model)
    if options.fsdp:
        fully_shard(model, mesh=init_device_mesh(group.device.type, (group.size,)), ignored_params=experts)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    # One fused update can't take FSDP's DTensors together with plain tensors, so the experts have their own group.
    parts = [[each for each in model.parameters() if (each in experts) == chosen] for chosen in (False, True)]
    optimizer = torch.optim.AdamW([{"params": part} for part in parts], lr=1e-2)

    def state(step: int) -> dict:
        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(model, optimizer), step), strict=True))

    first = 0
    if (options.checkpoint / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=options.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        first = saved["step"]

    for step in range(first, first + options.steps):
        batch = torch.randint(VOCABULARY, (BATCH,), generator=torch.Generator().manual_seed(step))
        tokens = batch.chunk(group.size)[group.rank].to(group.device)
        loss = nn.functional.cross_entropy(model(tokens), (tokens * tokens + 3) % VOCABULARY)
        loss.backward()
        cr.ep.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = cr.all_reduce(loss.detach(), group, op="avg")
        if group.rank == 0:
            print(f"step {step}: loss {mean:.6f}")

    dcp.save(state(first + options.steps), checkpoint_id=options.checkpoint)
dist.destroy_process_group()
