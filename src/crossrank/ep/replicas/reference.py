"""The definition of how a sender shares an expert's slots among its replicas."""

from torch import Tensor

LARGEST_ID = 2**63 - 1


def choose_replicas(ids: Tensor, starts: Tensor, replicas: Tensor, rank: int, load: Tensor, out: Tensor) -> None:
    """The slots that chose logical expert e go to `replicas[starts[e] : starts[e + 1]]` in turn, and add to `load[e]`.

    Each rank begins its turns one replica further on. A negative id stays. One that is too large is raised by the
    number of redundant experts, so that the exchange still refuses it; its error takes that off again.
    """
    num_redundant = len(replicas) - len(load)
    out.copy_((ids.long().clamp(max=LARGEST_ID - num_redundant) + num_redundant).where(ids >= 0, ids))
    for expert in range(len(load)):
        chosen, own = ids == expert, replicas[starts[expert] : starts[expert + 1]].long()
        out[chosen] = own[(rank + chosen.cumsum(0)[chosen] - 1) % len(own)]
        load[expert] += chosen.sum()
