"""An expert layer's steps on the CPU."""

from crossrank.kernels.mlp.cpu.products import expert_outer as expert_outer
from crossrank.kernels.mlp.cpu.products import expert_product as expert_product
from crossrank.kernels.mlp.cpu.products import plan_products as plan_products
from crossrank.kernels.mlp.cpu.rows import activate as activate
from crossrank.kernels.mlp.cpu.rows import combine_gradients as combine_gradients
