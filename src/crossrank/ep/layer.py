"""A whole mixture-of-experts layer over an ExpertParallel."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from crossrank import kernels
from crossrank.checks import check, check_choice, check_memory
from crossrank.ep import checkpoints, gradients, training
from crossrank.ep.parallel import ExpertParallel
from crossrank.toolchain import torch_private


class ExpertParallelMoE(nn.Module):
    """Router, dispatch, SwiGLU experts and combine. Layers may share one ExpertParallel.

    `gate` [E + n, H] is the whole router, and w13 [L, 2I, H] and w2 [L, H, I] are this rank's experts. `shared` holds
    the w13 and w2 of n experts that every rank has and every token uses, each weighted by the sigmoid of its gate row.
    The tensors become parameters without a copy. `scoring`, `renormalize` and `bias` are those of `kernels.route`.
    Under DDP or FSDP2, call `prepare_data_parallel` on the model first.
    """

    bias: Tensor | None

    def __init__(
        self,
        ep: ExpertParallel,
        gate: Tensor,
        w13: Tensor,
        w2: Tensor,
        *,
        scoring: str = "softmax",
        renormalize: bool = False,
        bias: Tensor | None = None,
        shared: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        check_choice("scoring", scoring, ("softmax", "sigmoid"))
        if ep.top_k > ep.num_experts:
            raise ValueError(f"top_k is {ep.top_k}, but there are only {ep.num_experts} experts to choose from")
        _check_experts(ep, "", w13, w2, len(ep.local_experts))
        self.num_shared = 0 if shared is None else _check_experts(ep, "shared ", *shared, None)
        check("gate", gate, (ep.num_experts + self.num_shared, ep.hidden), (ep.dtype,))
        if bias is not None:
            check("bias", bias, (ep.num_experts,))
        self.ep, self.scoring, self.renormalize = ep, scoring, renormalize
        self.gate, self.w13, self.w2 = map(_parameter, (gate, w13, w2))
        if shared is not None:
            self.shared_w13, self.shared_w2 = map(_parameter, shared)
        self.register_buffer("bias", bias)
        self._averaging: training.Averaging | None = None
        checkpoints.watch(self)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """DDP asks here just before it would overwrite every rank's experts with rank 0's."""
        if not recurse and not torch.compiler.is_compiling() and (ddp := torch_private.ddp_being_built()) is not None:
            path = next(name for name, module in ddp.module.named_modules() if module is self)
            if not {f"{path}.{name}".lstrip(".") for name in checkpoints.EXPERTS} <= ddp.parameters_to_ignore:
                self._refuse_mixing(
                    dist.get_process_group_ranks(ddp.process_group),
                    "DistributedDataParallel would overwrite every rank's experts with the first's. Call "
                    "crossrank.ep.prepare_data_parallel(model) on the model that it wraps, before wrapping it",
                )
        return super().named_parameters(prefix, recurse, remove_duplicate)

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 sets its DTensors here, before it has gathered any."""
        if name in checkpoints.EXPERTS and hasattr(value, "device_mesh"):
            self._refuse_mixing(
                value.device_mesh.mesh.flatten().tolist(),
                "fully_shard would mix different ranks' experts. Pass "
                "ignored_params=crossrank.ep.prepare_data_parallel(model) to every call of it",
            )
        super().__setattr__(name, value)

    def _refuse_mixing(self, ranks: Iterable[int], message: str) -> None:
        """A wrapper over ranks that all hold the same experts does no harm."""
        if len(set(ranks) & set(self.ep.group.internals.control.job_ranks)) > 1:
            raise ValueError(message)

    def forward(self, x: Tensor) -> Tensor:
        """Collective. x is [..., H]; ranks may have different numbers of tokens, or none."""
        check("x", x, (*[None] * (len(check("x", x, None)) - 1), self.ep.hidden), (self.ep.dtype,))
        for name, parameter in self.named_parameters() if torch.is_grad_enabled() else ():
            check_memory(name, parameter)
        tokens = x if x.ndim == 2 else x.reshape(-1, self.ep.hidden)
        differentiable = torch.is_grad_enabled() and gradients.wanted(x, *self.parameters())
        y = self._train(tokens) if differentiable else self._infer(tokens)
        return y if x.ndim == 2 else y.view(x.shape)

    def _infer(self, x: Tensor) -> Tensor:
        ep, top_k = self.ep, self.ep.top_k
        weights, ids = kernels.route(
            x, self.gate, top_k, scoring=self.scoring, renormalize=self.renormalize, bias=self.bias,
            num_shared=self.num_shared,
        )  # fmt: skip

        def run_shared() -> Tensor:
            return kernels.routed_experts(
                x, self.shared_w13, self.shared_w2, ids[:, top_k:], weights[:, top_k:], first_expert=ep.num_experts
            )

        # Replicas change how many rows an expert gets, by which the ordinary products choose their order of summation.
        invariant = ep._directory is not None and ep._settings.low_latency
        routed = (ids[:, :top_k], weights[:, :top_k]) if self.num_shared else (ids, weights)
        return ep.run_experts(
            x, *routed, self._cast(self.w13), self._cast(self.w2), invariant=invariant,
            shared=run_shared if self.num_shared else None,
        )  # fmt: skip

    def _cast(self, weight: Tensor) -> Tensor:
        """FSDP's mixed precision casts the other parameters, but not those that it was told to ignore."""
        return weight if weight.dtype == self.ep.dtype else weight.to(self.ep.dtype)

    def _train(self, x: Tensor) -> Tensor:
        ep = self.ep
        if ep._directory is not None:
            raise ValueError(
                "an ExpertParallelMoE can't be trained with placement=, since an expert's replicas would drift apart "
                "and an optimizer's state wouldn't follow a move. Run it under torch.no_grad()"
            )
        with torch.autocast(x.device.type, enabled=False):
            logits = x.float() @ self.gate.float().T
        experts: list[Tensor] = [self.w13, self.w2]
        if self._averaging is not None:
            experts = [training.Averaged.apply(weight, self._averaging) for weight in experts]
        weights, ids = training.route(logits[:, : ep.num_experts], ep.top_k, self.scoring, self.renormalize, self.bias)
        batch = ep.dispatch(x, ids, weights)
        y = ep.combine(training.run_experts(batch, *map(self._cast, experts)), batch)
        if not self.num_shared:
            return y
        every = torch.arange(self.num_shared, dtype=torch.int32, device=x.device).expand(len(x), -1)
        shares = logits[:, ep.num_experts :].sigmoid()
        return y + kernels.expert_mlp(x, self.shared_w13, self.shared_w2, every, shares)


def _check_experts(ep: ExpertParallel, kind: str, w13: Tensor, w2: Tensor, count: int | None) -> int:
    count, _, width = check(f"{kind}w2", w2, (count, ep.hidden, None), (ep.dtype,))
    return check(f"{kind}w13", w13, (count, 2 * width, ep.hidden), (ep.dtype,))[0]


def _parameter(tensor: Tensor) -> nn.Parameter:
    tensor = checkpoints.plain(tensor)
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, requires_grad=not tensor.is_inference())
