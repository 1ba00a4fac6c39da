"""Between tables and TensorDicts, on any device. Nothing here is public."""

from envpool_svc.pool.tensors._blanks import Blanks
from envpool_svc.pool.tensors._codec import TensorDictCodec
from envpool_svc.pool.tensors._copies import LARGE_BYTES
from envpool_svc.pool.tensors._device import parse_device, resolve_device
from envpool_svc.pool.tensors._fast_codec import autoreset_codec
from envpool_svc.pool.tensors._handover import Blocks
from envpool_svc.pool.tensors._inputs import Input, Inputs, pool_inputs
from envpool_svc.pool.tensors._outputs import Outputs, pool_outputs
from envpool_svc.pool.tensors._roots import Roots
from envpool_svc.pool.tensors._store import Held, LeafStore, as_leaves
from envpool_svc.pool.tensors._tensordicts import Leaves, flat_key, non_tensor, path

__all__ = [
    "LARGE_BYTES",
    "Blanks",
    "Blocks",
    "Held",
    "Input",
    "Inputs",
    "LeafStore",
    "Leaves",
    "Outputs",
    "Roots",
    "TensorDictCodec",
    "as_leaves",
    "autoreset_codec",
    "flat_key",
    "non_tensor",
    "parse_device",
    "path",
    "pool_inputs",
    "pool_outputs",
    "resolve_device",
]
