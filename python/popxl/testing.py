"""Lists of element types, for tests."""

from popxl.dtypes import _BY_NAME, dtype

__all__ = ["get_all_dtypes", "get_all_int_dtypes"]


def get_all_dtypes() -> list[dtype]:
    """Every numeric type, which leaves out bool."""
    return [x for x in _BY_NAME.values() if x.name != "bool"]


def get_all_int_dtypes(include_signed: bool = True, include_unsigned: bool = True) -> list[dtype]:
    wanted = {True: include_signed, False: include_unsigned}
    return [x for x in _BY_NAME.values() if x.is_int and wanted[x.is_signed]]
