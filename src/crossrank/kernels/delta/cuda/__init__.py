from crossrank.kernels.delta.cuda.chunked import delta_rule as delta_rule
from crossrank.kernels.delta.cuda.inputs import delta_gates as delta_gates
from crossrank.kernels.delta.cuda.inputs import qk_map as qk_map
from crossrank.kernels.delta.cuda.step import delta_rule_step as delta_rule_step
from crossrank.kernels.delta.cuda.walk import delta_rule_walk as delta_rule_walk
