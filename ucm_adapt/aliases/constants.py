"""Stands in for the released variants that only returned a constant. Flags have replaced them."""


def returns_true(*_: object, **__: object) -> bool:
    return True


def returns_false(*_: object, **__: object) -> bool:
    return False


def returns_none(*_: object, **__: object) -> None:
    return None
