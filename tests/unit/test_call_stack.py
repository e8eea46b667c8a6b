"""Finding the object that is calling us."""

from ucm_adapt.call_stack import enclosing


class Caller:
    def call(self, function):
        return function()


def test_the_nearest_running_method_gives_its_object():
    outer, inner = Caller(), Caller()
    assert outer.call(lambda: inner.call(lambda: enclosing(Caller))) is inner
    assert enclosing(Caller) is None


def test_without_a_name_the_nearest_variable_of_the_type_counts():
    def work_on(any_name):
        return enclosing(Caller, name=None)

    outer, inner = Caller(), Caller()
    assert outer.call(lambda: work_on(inner)) is inner
    assert enclosing(TimeoutError, name=None) is None
