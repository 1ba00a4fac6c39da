"""Sends work to the workers, waits for it and supervises them, in NumPy alone. Nothing here is public."""

from envpool_svc.engine._engine import Engine
from envpool_svc.engine._lending import Lending
from envpool_svc.engine._reports import again
from envpool_svc.engine._start import start
from envpool_svc.engine._states import DUE, FAILED, FINISHED, INTERRUPTED, NEED_RESET, READY, UNSET, Loan
from envpool_svc.engine._work import Codec, Work
