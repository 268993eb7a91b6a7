"""An expert layer's steps in Triton."""

from crossrank.kernels.mlp.cuda.products import expert_outer as expert_outer
from crossrank.kernels.mlp.cuda.products import expert_product as expert_product
from crossrank.kernels.mlp.cuda.products import plan_products as plan_products
from crossrank.kernels.mlp.cuda.rows import activate as activate
from crossrank.kernels.mlp.cuda.rows import combine_gradients as combine_gradients
