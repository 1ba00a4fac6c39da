"""What the library's other packages use of envs, beyond the public names. Nothing here is public."""

from envpool_svc.envs._adapt import adapt, describe
from envpool_svc.envs._convention import OLD_RESET, OLD_STEP, bad_reset, bad_step, is_reset
from envpool_svc.envs._duck import Adapter
from envpool_svc.envs._special_specs import FLAGS, RENAMED, OneHot, Total

__all__ = [
    "FLAGS",
    "OLD_RESET",
    "OLD_STEP",
    "RENAMED",
    "Adapter",
    "OneHot",
    "Total",
    "adapt",
    "bad_reset",
    "bad_step",
    "describe",
    "is_reset",
]
