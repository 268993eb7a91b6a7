"""Registers the torch.distributed backend. `import torch` runs this, so it stays tiny and can't fail."""

from typing import Any


def register() -> None:
    try:
        import torch.distributed as dist

        if "crossrank" not in dist.Backend.backend_list:
            dist.Backend.register_backend("crossrank", _create, extended_api=True, devices=["cpu", "cuda"])
    except Exception:  # a PyTorch without distributed support; `init_process_group` then names the unknown backend
        pass


def _create(*arguments: Any) -> Any:
    from crossrank.integrations.torch_backend import create

    return create(*arguments)
