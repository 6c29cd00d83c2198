"""What the tuned criterion hands to its losses, whether PyTorch or the kernels compute them."""

from typing import NamedTuple

from torch import Tensor


class Pairing(NamedTuple):
    """What the losses of a stack of groups are taken against."""

    own: Tensor  # [groups, batch, queries]
    union: Tensor  # [batch, queries]
    most_pairs: int  # no image has more in the union
    exists: Tensor  # [queries], False for padding
    pays: Tensor  # which background terms count; broadcasts to the logits
    per_box: Tensor
    per_pair: Tensor
