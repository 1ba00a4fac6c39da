"""What the library's other packages use of envs, beyond the public names. Nothing here is public.

Saved pools and crash programs find the classes of transforms and specs here, by name.
"""

from envpool_svc.envs._adapt import adapt, build_batch
from envpool_svc.envs._adapters import Adapter
from envpool_svc.envs._array_transforms import (
    CatFrames,
    CatTensors,
    DoubleToFloat,
    ObservationNorm,
    RescaleAction,
)
from envpool_svc.envs._batches import Batch, stack, take_rows
from envpool_svc.envs._convention import (
    bad_result,
    batch_flags,
    batch_rewards,
    ended_twice,
    ignored_mask,
    is_reset,
    is_step,
    old_api_hint,
    require_one_per_env,
)
from envpool_svc.envs._describe import FLAGS, PRIMED, RENAMED, Mask, OneHot, Total, describe
from envpool_svc.envs._episode_transforms import (
    ActionChunks,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
)
from envpool_svc.envs._generators import borrowed_generators, global_generators, set_global_generators
from envpool_svc.envs._transform import Compose, Leaves, Transform
