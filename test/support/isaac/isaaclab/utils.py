from isaaclab.app import kit


def has_kit():
    return bool(kit)
