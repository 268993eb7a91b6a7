from crossrank.kernels.latent.cuda.attention import latent_decode as latent_decode
from crossrank.kernels.latent.cuda.attention import latent_prefill as latent_prefill
from crossrank.kernels.latent.cuda.write import latent_rotary_and_cache as latent_rotary_and_cache
