"""The calls of MSCCL++'s example for PyTorch, which needs no MPI."""

import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.backends import CPU, TRITON

from crossrank.bench.peers import process_group
from crossrank.compat import mscclpp
from crossrank.compat.mscclpp import ext, utils


@pytest.mark.parametrize("backend", [TRITON if torch.cuda.is_available() else CPU], indirect=True, ids=["native"])
@pytest.mark.parametrize("meeting", ["address", "torch"])
def test_an_all_reduce_of_tensors(ranks, meeting):
    def on_rank(group, port):
        if meeting == "address":
            comm = mscclpp.CommGroup(interfaceIpPortTrio=f"lo:127.0.0.1:{port}", rank=group.rank, size=group.size)
        else:
            with process_group(group):
                comm = mscclpp.CommGroup(torch_group=dist.group.WORLD)
        assert (comm.my_rank, comm.nranks, comm.nranks_per_node) == (group.rank, 2, 2)
        x = torch.utils.dlpack.from_dlpack(mscclpp.RawGpuBuffer(4096).to_dlpack(data_type=str(torch.float16)))
        assert x.shape == (2048,) and x.device == group.device and not x.any()
        with mock.patch.object(ext, "is_nvls_supported", lambda: True):
            algorithms = ext.AlgorithmCollectionBuilder().build_default_algorithms(x.data_ptr(), x.nbytes, comm.my_rank)
        by_name = {each.name: each for each in algorithms.get_by_collective("allreduce")}
        x += group.rank + 1
        for name in "nvls_warp_pipeline", "packet":
            by_name[f"default_allreduce_{name}"].execute(
                comm.communicator, x.data_ptr(), x.data_ptr(), x.nbytes, x.nbytes,
                utils.torch_dtype_to_mscclpp_dtype(x.dtype), mscclpp.ReduceOp.SUM, executor=None,
            )  # fmt: skip
        comm.barrier()
        assert (x == 6).all()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks(2, on_rank, port)


def test_refusals():
    for message, call in {
        "needs an mpi4py": mscclpp.CommGroup,
        "address:port": lambda: mscclpp.CommGroup(interfaceIpPortTrio="lo", rank=0, size=2),
        "no data type": lambda: utils.torch_dtype_to_mscclpp_dtype(torch.float64),
        "must name a dtype": lambda: mscclpp.RawGpuBuffer(8).to_dlpack("torch.zeros"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
