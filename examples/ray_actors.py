"""Ray actors as ranks. Each is given its place as torchrun would give it, and keeps its group between calls.

python examples/ray_actors.py
"""

import os
import socket

import ray
import torch

import crossrank as cr

SIZE = 2


class Rank:
    def free_address(self) -> tuple[str, int]:
        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as probe:
            return host, probe.getsockname()[1]

    def join(self, rank: int, size: int, host: str, port: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR=host, MASTER_PORT=str(port))
        self.group = cr.init()  # an actor sees only the GPU that Ray has given it

    def sum(self, values: list[float]) -> list[float]:
        return cr.all_reduce(torch.tensor(values, device=self.group.device), self.group).tolist()

    def close(self) -> None:
        self.group.close()


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    gpus_each = 1 if ray.cluster_resources().get("GPU", 0) >= SIZE else 0
    actors = [ray.remote(Rank).options(num_cpus=0, num_gpus=gpus_each).remote() for _ in range(SIZE)]
    host, port = ray.get(actors[0].free_address.remote())
    # These calls are collective: start them on every actor before waiting for any.
    ray.get([actor.join.remote(rank, SIZE, host, port) for rank, actor in enumerate(actors)])
    results = ray.get([actor.sum.remote([1.0, 10.0 * rank]) for rank, actor in enumerate(actors)])
    print(results)
    assert results == [[2, 10]] * SIZE
    ray.get([actor.close.remote() for actor in actors])
    ray.shutdown()
