"""The pickler of the side channel."""

from envpool_svc.objects.pickler import Pickler as Pickler
