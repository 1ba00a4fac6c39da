"""Between tables and TensorDicts, on any device. Nothing here is public."""

from envpool_svc.pool.tensors._codec import Roots, TensorDictCodec, carried_leaves
from envpool_svc.pool.tensors._device import Selection, indexable, parse_device, resolve_device
from envpool_svc.pool.tensors._inputs import Input, Inputs, pool_inputs
from envpool_svc.pool.tensors._memory import NUMPY_DTYPES, Recycler, SharedBuffer
from envpool_svc.pool.tensors._outputs import Backing, Outputs, placed, pool_outputs, to_arrays
from envpool_svc.pool.tensors._store import LeafStore, RowStore
from envpool_svc.pool.tensors._tensordicts import (
    Leaves,
    builder,
    flat_key,
    flatten,
    non_tensor,
    own_objects,
    path,
)
