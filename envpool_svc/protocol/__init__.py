"""What the parent and its workers share. Nothing here is public."""

from envpool_svc.protocol._layout import (
    DONE,
    ENV_INDEX,
    IS_INIT,
    LAST_OBSERVATION,
    METERS,
    RECORD,
    RECORD_LENGTH,
    RECORD_SEEN,
    RESTARTED,
    REWARD,
    SKIPPED,
    STEP_COUNT,
    TERMINATED,
    TRUNCATED,
    WHOLE_INFO,
    Field,
    Key,
    Layout,
    Meter,
    Schema,
    aligned,
    final,
    name,
    presence,
)
from envpool_svc.protocol._table import Recorder, Rows, Table, where_set
from envpool_svc.protocol._tickets import Tickets
from envpool_svc.protocol.blocks import Address
from envpool_svc.protocol.signals import has_spare_cpu, patience
from envpool_svc.protocol.wire import AUTORESET, DEFERRED_AUTORESET, NO_AUTORESET, ROLLOUT, STEP_PAST_END
