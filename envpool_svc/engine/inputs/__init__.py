"""Checks what callers pass, in NumPy alone. Nothing here is public."""

from envpool_svc.engine.inputs._actions import FEW, ActionCheck, as_numpy, bad_input, split_actions
from envpool_svc.engine.inputs._arguments import options_list, packed, packed_options, seed_list, select
from envpool_svc.engine.inputs._sizes import require_evaluation_fits, require_rollout_fits
