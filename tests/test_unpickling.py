"""`unpickle` relies on private names of cloudpickle. These tests fail if a release changes them."""

import enum

import cloudpickle

from envpool_svc.common._unpickling import unpickle


def test_a_class_that_comes_back_by_value_stays_as_it_is():
    class Settings:
        speed = 1

    data = cloudpickle.dumps(Settings())
    Settings.speed = 2
    assert type(unpickle(data)) is Settings and Settings.speed == 2
    # What plain unpickling would have done.
    cloudpickle.loads(data)
    assert Settings.speed == 1


def test_an_enum_that_comes_back_by_value_keeps_its_methods():
    class Gear(enum.Enum):
        LOW = 1

        def ratio(self):
            return 3

    ratio = Gear.ratio
    assert unpickle(cloudpickle.dumps(Gear.LOW)) is Gear.LOW and Gear.ratio is ratio
