"""The name of this host's time zone."""


def local_zone() -> str:
    from tzlocal import get_localzone_name

    return get_localzone_name() or "UTC"
