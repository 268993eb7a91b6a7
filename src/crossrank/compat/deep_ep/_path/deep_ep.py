"""With this folder first on the path, `deep_ep` is `crossrank.compat.deep_ep`."""

import sys

import crossrank.compat.deep_ep as ours

sys.modules.update({"deep_ep": ours, "deep_ep.buffer": ours.buffer, "deep_ep.utils": ours.utils})
